"""Reads recipes and finds their mistakes. Nothing here loads torch or a model."""

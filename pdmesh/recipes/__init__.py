"""Recipes: reading them, and finding their mistakes. Nothing here loads torch or a model."""

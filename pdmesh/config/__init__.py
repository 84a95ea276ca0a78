"""Typed settings, and the flags and variables that set them."""

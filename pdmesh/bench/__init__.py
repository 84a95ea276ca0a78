"""Load generation and its figures."""

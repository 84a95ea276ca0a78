"""Chooses the workers for each request."""

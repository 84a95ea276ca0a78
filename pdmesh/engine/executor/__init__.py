"""Starts a worker's ranks, in this process or in others, and calls them."""

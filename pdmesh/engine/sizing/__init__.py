"""Checks that a model fits in memory, and sizes the KV pools."""

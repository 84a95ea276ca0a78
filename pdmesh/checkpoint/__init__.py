"""Finds and identifies a model's files, without loading torch."""

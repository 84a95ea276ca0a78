"""Receives an answer's tokens from decode workers, and fails over when one is lost."""

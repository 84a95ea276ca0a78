"""Benchmarks and evaluations of a server, and their results."""

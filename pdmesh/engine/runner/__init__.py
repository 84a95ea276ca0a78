"""Runs a step on one rank: the forward pass, sampling and drafting."""

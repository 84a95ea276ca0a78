"""Continuous batching: scheduler, runner and sampler."""

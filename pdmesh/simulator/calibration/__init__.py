"""Measures what steps, requests and transfers cost on this machine."""

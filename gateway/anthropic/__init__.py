"""Anthropic's Messages API: its routes, requests and replies."""

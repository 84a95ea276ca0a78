"""OpenAI's API: its routes, requests and replies."""

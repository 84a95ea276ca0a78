"""OpenAI's Responses API: its routes, requests and replies."""

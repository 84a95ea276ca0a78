"""The gateway: client APIs, tokenizer and routing."""

"""From text to tokens, and from tokens back to text, reasoning and tool calls."""

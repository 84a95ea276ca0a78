"""The decode service: has its pages filled, and streams tokens."""

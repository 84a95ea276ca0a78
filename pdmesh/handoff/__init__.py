"""Negotiation and the two sides of a handoff. No I/O; time is passed in."""

"""The handshake and both sides of a handoff. They do no I/O, and the time is passed in."""

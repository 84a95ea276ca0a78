"""Which bytes each decode rank reads from each prefill rank. It does no I/O."""

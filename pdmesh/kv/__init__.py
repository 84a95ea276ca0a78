"""The KV cache: its geometry, layouts, memory, page ownership and prefix keys. It does no I/O."""

"""Reading another process's memory. Transports know addresses and lengths only."""

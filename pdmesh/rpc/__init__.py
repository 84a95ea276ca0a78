"""gRPC servers and channels, with their auth and errors."""

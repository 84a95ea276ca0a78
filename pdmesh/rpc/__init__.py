"""gRPC servers, channels, errors and membership."""

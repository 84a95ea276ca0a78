"""The gRPC Inference service."""

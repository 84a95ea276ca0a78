"""Disaggregated LLM serving: prefill and decode as a gRPC mesh."""

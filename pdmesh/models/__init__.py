"""The model families, each a description of how it combines the shared layers."""

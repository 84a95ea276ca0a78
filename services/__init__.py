"""The mesh's inner services. None imports another."""

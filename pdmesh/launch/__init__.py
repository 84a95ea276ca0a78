"""Starts and supervises a mesh's processes, or renders them for a cluster's scheduler."""

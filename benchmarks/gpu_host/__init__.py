"""Packs the GPU bundle, and runs it on a GPU host. See docs/gpu-bundle.md.

What benchmarks/gpu.py imports runs before anything is installed, and so uses only the standard
library. Each measurement is a module that runs in a process of its own.
"""

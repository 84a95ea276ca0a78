"""The native CPU kernels: C++ in csrc/, and its Python bindings."""

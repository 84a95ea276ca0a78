"""Decides what each step computes, and who owns each KV page. It holds no tensors."""

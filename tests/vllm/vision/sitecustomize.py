"""Lets PyPI's torchvision, which is a CUDA build, be imported beside a CPU's torch.

vLLM imports it for Qwen3.5, and calls none of it for text. Its compiled operators don't load, and
its import fails unless these two are declared.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

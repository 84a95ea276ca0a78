"""Recognises the modules of a transformers model that one of pdmesh's kernels computes whole.

Each of these is many small torch operations, which would take a quarter of a decode step.
"""

import contextlib
import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from transformers.activations import SiLUActivation

MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")
GATED_MLP = ("down_proj", (operator.mul, ("act_fn", ("gate_proj", "x")), ("up_proj", "x")))
NORM_OFFSETS = (0.0, 1.0)
"""Gemma's kin store a norm's weight less 1."""


class _ChildrenAreLeaves(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether the module's code is down_proj(silu(gate_proj(x)) * up_proj(x)), and no more.

    Trying it on some input wouldn't do, since many MLPs clamp their largest values.
    """
    children = dict(module.named_children())
    if children.keys() != {*MLP_LAYERS, "act_fn"}:
        return False
    if type(children["act_fn"]) not in (nn.SiLU, SiLUActivation):
        return False
    with contextlib.suppress(Exception):  # Code that can't be traced is some other code.
        *steps, output = _ChildrenAreLeaves().trace(module).nodes
        return len(steps) == 6 and _expression(output.args[0]) == GATED_MLP
    return False


def has_gated_experts(module: Any) -> bool:
    """Whether an experts module computes silu(gate) * up, from the two halves of one projection."""
    is_default = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    return is_default and type(module.act_fn) in (nn.SiLU, SiLUActivation)


def _expression(node: Any) -> object:
    return "x" if node.op == "placeholder" else (node.target, *map(_expression, node.args))


class RmsNorm(NamedTuple):
    weight: Tensor
    epsilon: float


def as_rms_norm(module: Any) -> RmsNorm | None:
    """Returns the norm that gives what the module gives, on large and on tiny inputs."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weights = dict(module.named_parameters())
    is_candidate = (
        type(module).__name__.endswith("RMSNorm")
        and len(inspect.signature(module.forward).parameters) == 1
        and weights.keys() == {"weight"}
        and weights["weight"].ndim == 1
    )
    if not (is_candidate and isinstance(epsilon, float)):
        return None
    stored = weights["weight"].data.float()
    x = torch.randn(2, 1, len(stored), generator=torch.Generator().manual_seed(0))
    x = (x + 1) * torch.tensor([100.0, epsilon**0.5]).view(2, 1, 1)
    found = torch.func.functional_call(module, {"weight": stored}, x)
    for offset in NORM_OFFSETS:
        expected = functional.rms_norm(x, stored.shape, stored + offset, epsilon)
        if found.dtype is expected.dtype and torch.allclose(found, expected, atol=1e-5):
            return RmsNorm(stored + offset, epsilon)
    return None

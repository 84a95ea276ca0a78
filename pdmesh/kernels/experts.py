"""What the kernels need to know of a mixture of experts, and what they give back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from pdmesh.kernels.base import Linear


@dataclass(frozen=True)
class GatedMlp:
    gate_up_proj: "Linear"
    down_proj: "Linear"

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x), residual)


@dataclass(frozen=True)
class Routing:
    """A token uses `top_k` experts, from the best `top_groups` of `num_groups` equal groups."""

    top_k: int
    normalise: bool = True
    """Whether the chosen experts' weights are made to sum to 1, before `scale` multiplies them."""
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias: Tensor | None = None
    """With a float32 bias, which only the choice sees, scores are sigmoids and not a softmax."""


class Router(Protocol):
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts' ids and their weights, each as [row, top_k]."""


class Experts(Protocol):
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Returns each row's weighted sum over those of its chosen experts that this rank holds.

        On a CPU, a row adds its experts in the order of their ids.
        """

"""The models and batches that are measured, and the least work that a step of each must do."""

from dataclasses import dataclass
from typing import Any, NamedTuple

ELEMENT_BYTES = 2
"""Weights and KV are in bfloat16."""


@dataclass(frozen=True)
class Batch:
    num_sequences: int
    prompt_tokens: int
    decode_steps: int = 0
    """With none, it is the prompt that is timed."""

    @property
    def name(self) -> str:
        if self.decode_steps:
            return f"decode, batch {self.num_sequences}"
        return f"prompt of {self.prompt_tokens}"


class TokenCost(NamedTuple):
    num_bytes: float
    flops: float


@dataclass(frozen=True)
class Shape:
    """A Qwen3 model. With experts, `intermediate_size` is that of one expert."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    num_experts: int = 0
    top_k: int = 0

    def config(self) -> dict[str, Any]:
        keys = {
            "model_type": "qwen3",
            "num_hidden_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab_size,
        }
        if not self.num_experts:
            return keys
        return keys | {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": self.intermediate_size,
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.top_k,
            "norm_topk_prob": True,
        }

    def layer_weights(self, num_rows: int) -> float:
        """Returns how many of the layers' weights these rows use, if they choose experts evenly."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        num_mlps = 1.0
        if self.num_experts:
            num_mlps = self.num_experts * (1 - (1 - self.top_k / self.num_experts) ** num_rows)
        matrix_rows = attention + self.num_experts + 3 * self.intermediate_size * num_mlps
        return self.num_layers * matrix_rows * self.hidden_size

    def token_cost(self, batch: Batch) -> TokenCost:
        """A step moves each weight that it uses, and each sequence's KV, at least once."""
        if batch.decode_steps:
            num_rows = batch.num_sequences
            context = mean_keys = batch.prompt_tokens + batch.decode_steps / 2
        else:
            num_rows = batch.num_sequences * batch.prompt_tokens
            context = batch.prompt_tokens
            mean_keys = context / 2
        head_weights = self.vocab_size * self.hidden_size
        kv_per_head = 2 * self.num_layers * self.head_dim
        kv_elements = batch.num_sequences * context * self.num_kv_heads * kv_per_head
        elements = self.layer_weights(num_rows) + head_weights + kv_elements
        products = self.layer_weights(1) + mean_keys * self.num_heads * kv_per_head
        products += head_weights * batch.num_sequences / num_rows
        return TokenCost(ELEMENT_BYTES * elements / num_rows, 2 * products)


@dataclass(frozen=True)
class Workload:
    device: str
    models: dict[str, Shape]
    batches: tuple[Batch, ...]
    checked: Batch
    """transformers scores pdmesh's answer to this."""
    runs: int
    copy_bytes: int
    matrix_size: int
    handoff_tokens: int


ON_GPU = Workload(
    device="cuda",
    models={
        # These are Qwen3-8B, and 12 of the 48 layers of Qwen3-30B-A3B. Each has 8.1 to 8.2 billion
        # parameters.
        "dense": Shape(36, 4096, 12288, 32, 8, 128, 151936),
        "moe": Shape(12, 2048, 768, 32, 4, 128, 151936, num_experts=128, top_k=8),
    },
    batches=(Batch(1, 4096), Batch(1, 512, decode_steps=64), Batch(64, 512, decode_steps=64)),
    checked=Batch(1, 300, decode_steps=16),
    runs=3,
    copy_bytes=2 << 30,
    matrix_size=8192,
    handoff_tokens=4096,
)
INTERPRETED = Workload(
    device="cpu",
    models={
        "dense": Shape(1, 64, 128, 2, 1, 32, 512),
        "moe": Shape(1, 64, 32, 2, 1, 32, 512, num_experts=4, top_k=2),
    },
    batches=(Batch(1, 16), Batch(1, 4, decode_steps=4), Batch(2, 4, decode_steps=8)),
    checked=Batch(1, 5, decode_steps=2),
    runs=1,
    copy_bytes=1 << 20,
    matrix_size=64,
    handoff_tokens=64,
)

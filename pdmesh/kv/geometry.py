"""What a cache's bytes mean. Every size in bytes is derived here."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Self

from pdmesh.v1 import kv_pb2

VECTOR_BYTES = 16


class Layout(enum.StrEnum):
    NHD = "nhd"
    HND = "hnd"
    VECTORIZED_5D = "vectorized_5d"


class KvDtype(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FP8_E4M3 = "fp8_e4m3"

    @property
    def element_bytes(self) -> int:
        return {KvDtype.FLOAT32: 4, KvDtype.FP8_E4M3: 1}.get(self, 2)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache alike and share a page table."""

    num_layers: int
    num_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    """Tokens that a query sees, itself included. Zero for full attention."""
    first_head: int = 0

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    def on_rank(self, rank: int, num_ranks: int) -> "CacheGroup":
        """One rank's heads. Where ranks outnumber heads, neighbouring ranks hold the same one."""
        first, count = rank * self.num_heads // num_ranks, max(1, self.num_heads // num_ranks)
        return dataclasses.replace(self, first_head=first, num_heads=count)

    def to_proto(self) -> kv_pb2.CacheGroup:
        return kv_pb2.CacheGroup(
            kind=kv_pb2.CACHE_KIND_SLIDING_WINDOW if self.window else kv_pb2.CACHE_KIND_FULL,
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            window=self.window,
            first_head=self.first_head,
        )


@dataclass(frozen=True)
class Geometry:
    """One rank's cache. Each group has a region of pages; a page is, layer by layer, K then V.

    With a page's layers adjacent, consecutive pages are one range for a transport.
    """

    page_size: int
    layout: Layout
    dtype: KvDtype
    groups: tuple[CacheGroup, ...]

    def __post_init__(self) -> None:
        if self.layout is not Layout.VECTORIZED_5D:
            return
        sizes = [("--page-size", self.page_size)]
        sizes += [("the model's head size", group.key_dim) for group in self.groups]
        sizes += [("the model's head size", group.value_dim) for group in self.groups]
        for name, size in sizes:
            if size % self.vector_len:
                raise ValueError(
                    f"--kv-layout vectorized_5d with {self.dtype} needs {name} to be a multiple "
                    f"of {self.vector_len}, and it is {size}"
                )

    @property
    def vector_len(self) -> int:
        """X of the `vectorized_5d` layout."""
        return VECTOR_BYTES // self.dtype.element_bytes

    def item_bytes(self, group: CacheGroup, head_dim: int) -> int:
        """Bytes of one page of one layer's K or V."""
        return self.page_size * group.num_heads * head_dim * self.dtype.element_bytes

    @property
    def kv_item_len(self) -> int:
        return self.item_bytes(self.groups[0], self.groups[0].key_dim)

    def page_bytes(self, group: CacheGroup) -> int:
        return group.num_layers * self.item_bytes(group, group.key_dim + group.value_dim)

    @property
    def token_bytes(self) -> int:
        return sum(map(self.page_bytes, self.groups)) // self.page_size

    def split(self, num_ranks: int) -> tuple["Geometry", ...]:
        """Each rank's part of a whole model's cache."""
        return tuple(
            dataclasses.replace(self, groups=tuple(g.on_rank(rank, num_ranks) for g in self.groups))
            for rank in range(num_ranks)
        )

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def to_proto(self) -> kv_pb2.KvGeometry:
        return kv_pb2.KvGeometry(
            page_size=self.page_size,
            kv_item_len=self.kv_item_len,
            layout=kv_pb2.KvLayout.Value(f"KV_LAYOUT_{self.layout.name}"),
            dtype=kv_pb2.KvDtype.Value(f"KV_DTYPE_{self.dtype.name}"),
            groups=[group.to_proto() for group in self.groups],
        )

    @classmethod
    def from_proto(cls, message: kv_pb2.KvGeometry) -> Self:
        """Raises ValueError unless the message is a geometry that this version knows."""
        groups = tuple(
            CacheGroup(g.num_layers, g.num_heads, g.key_dim, g.value_dim, g.window, g.first_head)
            for g in message.groups
        )
        layout, dtype = Layout(layout_name(message.layout)), KvDtype(dtype_name(message.dtype))
        geometry = cls(message.page_size, layout, dtype, groups)
        sized = groups and all(0 < geometry.page_bytes(group) < 2**48 for group in groups)
        if not (sized and geometry.to_proto() == message):
            raise ValueError("the geometry is incomplete or contradicts itself")
        return geometry

    def __str__(self) -> str:
        return (
            f"page_size={self.page_size} layout={self.layout} dtype={self.dtype} "
            f"kv_item_len={self.kv_item_len}"
        )


def layout_name(number: int) -> str:
    value = kv_pb2.KvLayout.DESCRIPTOR.values_by_number.get(number)
    return str(value.name).removeprefix("KV_LAYOUT_").lower() if value else f"unknown ({number})"


def dtype_name(number: int) -> str:
    value = kv_pb2.KvDtype.DESCRIPTOR.values_by_number.get(number)
    return str(value.name).removeprefix("KV_DTYPE_").lower() if value else f"unknown ({number})"

"""What a cache's bytes mean. Every size in bytes is derived here."""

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

    @property
    def element_bytes(self) -> int:
        return 4 if self is KvDtype.FLOAT32 else 2


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache alike and share a page table."""

    num_layers: int
    num_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    """Tokens that a query sees, itself included. Zero for full attention."""

    def to_proto(self) -> kv_pb2.CacheGroup:
        return kv_pb2.CacheGroup(
            kind=kv_pb2.CACHE_KIND_SLIDING_WINDOW if self.window else kv_pb2.CACHE_KIND_FULL,
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            window=self.window,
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
            CacheGroup(g.num_layers, g.num_heads, g.key_dim, g.value_dim, g.window)
            for g in message.groups
        )
        layout, dtype = Layout(layout_name(message.layout)), KvDtype(dtype_name(message.dtype))
        geometry = cls(message.page_size, layout, dtype, groups)
        if not (groups and message.page_size and geometry.to_proto() == message):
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

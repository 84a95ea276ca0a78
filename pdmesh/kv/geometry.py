"""Describes what a KV cache's bytes mean. Every size in bytes is derived here.

A *cache group* is layers that cache alike, and has one region of memory. A *pool* is the groups
that keep the same tokens, and so share one page table. An *item* is one layer's K or V in one page.
"""

import dataclasses
import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pdmesh.kv.memo import PicklesSnapshot
from pdmesh.v1 import kv_pb2

VECTOR_BYTES = 16
"""The size of the innermost axis of the `vectorized_5d` layout."""
MAX_PAGE_BYTES = 2**48
"""No address space holds a page this large, so a peer that claims one is refused."""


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
        return _ELEMENT_BYTES[self]


_ELEMENT_BYTES = {KvDtype.FLOAT32: 4, KvDtype.BFLOAT16: 2, KvDtype.FLOAT16: 2, KvDtype.FP8_E4M3: 1}


class GroupKind(enum.Enum):
    KV = enum.auto()
    """A key and a value for each token and head."""
    LATENT = enum.auto()
    """One key for each token, whose first `value_dim` elements are also its value."""
    STATE = enum.auto()
    """A recurrent state of `key_dim` elements for each request and head. Its pages are slots."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache alike, in one region of memory."""

    num_layers: int
    num_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    """The number of tokens that a query sees, itself included. It is 0 for full attention."""
    first_head: int = 0
    """The first of the model's KV heads that this rank holds."""
    kind: GroupKind = GroupKind.KV
    dtype: KvDtype | None = None
    """The element type of a state. Every other kind of group has the geometry's type."""
    is_draft: bool = False
    """Whether only the drafter reads the group. Such a group comes last."""

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def stored_dims(self) -> tuple[int, ...]:
        """The head size of K, and then that of V if the group stores V."""
        return (self.key_dim, self.value_dim) if self.kind is GroupKind.KV else (self.key_dim,)

    def on_rank(self, rank: int, num_ranks: int) -> "CacheGroup":
        heads = heads_on_rank(self.num_heads, rank, num_ranks)
        return dataclasses.replace(self, first_head=heads.start, num_heads=len(heads))

    def to_proto(self) -> kv_pb2.CacheGroup:
        kind = self.kind.name
        if self.kind is GroupKind.KV:
            kind = "SLIDING_WINDOW" if self.window else "FULL"
        dtype = self.dtype.name if self.dtype else "UNSPECIFIED"
        return kv_pb2.CacheGroup(
            kind=kv_pb2.CacheKind.Value(f"CACHE_KIND_{kind}"),
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            window=self.window,
            first_head=self.first_head,
            dtype=kv_pb2.KvDtype.Value(f"KV_DTYPE_{dtype}"),
            is_draft=self.is_draft,
        )

    @classmethod
    def from_proto(cls, message: kv_pb2.CacheGroup) -> Self:
        kinds = {
            kv_pb2.CACHE_KIND_LATENT: GroupKind.LATENT,
            kv_pb2.CACHE_KIND_STATE: GroupKind.STATE,
        }
        kind = kinds.get(message.kind, GroupKind.KV)
        return cls(
            num_layers=message.num_layers,
            num_heads=message.num_heads,
            key_dim=message.key_dim,
            value_dim=message.value_dim,
            window=message.window if kind is GroupKind.KV else 0,
            first_head=message.first_head,
            kind=kind,
            dtype=KvDtype(dtype_name(message.dtype)) if kind is GroupKind.STATE else None,
            is_draft=message.is_draft,
        )


def heads_on_rank(num_heads: int, rank: int, num_ranks: int) -> range:
    """Returns a rank's KV heads. Where ranks outnumber heads, neighbouring ranks share a head."""
    first = rank * num_heads // num_ranks
    return range(first, first + max(1, num_heads // num_ranks))


@dataclass(frozen=True)
class Pool:
    """Cache groups that keep the same tokens, and so share a sequence's page table."""

    groups: tuple[int, ...]
    """The groups' indices in the geometry."""
    window: int
    is_state: bool

    @property
    def name(self) -> str:
        if self.is_state:
            return "state"
        return "window" if self.window else "kv"

    def first_live_token(self, num_tokens: int) -> int:
        """Returns the earliest position that the token at position `num_tokens` attends to."""
        return max(0, num_tokens + 1 - self.window) if self.window else 0


@dataclass(frozen=True)
class Geometry(PicklesSnapshot):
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
        for group in self.groups:
            if group.kind is not GroupKind.STATE:
                sizes += [
                    ("the model's head size", dim) for dim in (group.key_dim, group.value_dim)
                ]
        for name, size in sizes:
            if size % self.vector_len:
                raise ValueError(
                    f"--kv-layout vectorized_5d with {self.dtype} needs {name} to be a multiple "
                    f"of {self.vector_len}, and it is {size}"
                )

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """The pools, in the order of their first groups."""
        groups_by_pool: dict[tuple[int, bool], list[int]] = {}
        for index, group in enumerate(self.groups):
            is_state = group.kind is GroupKind.STATE
            groups_by_pool.setdefault((group.window, is_state), []).append(index)
        return tuple(
            Pool(tuple(groups), window, is_state)
            for (window, is_state), groups in groups_by_pool.items()
        )

    @cached_property
    def state_pool(self) -> int | None:
        return next((index for index, pool in enumerate(self.pools) if pool.is_state), None)

    def for_group(self, group: CacheGroup) -> "Geometry":
        """Returns the geometry of this group alone. A state is stored as a page of one token."""
        if group.kind is GroupKind.STATE:
            return Geometry(1, Layout.NHD, group.dtype or self.dtype, (group,))
        return Geometry(self.page_size, self.layout, self.dtype, (group,))

    @property
    def vector_len(self) -> int:
        """The number of elements in a vector of the `vectorized_5d` layout."""
        return VECTOR_BYTES // self.dtype.element_bytes

    def item_bytes(self, group: CacheGroup, head_dim: int) -> int:
        """Returns the bytes of one layer's K or V in one page."""
        stored = self.for_group(group)
        return stored.page_size * group.num_heads * head_dim * stored.dtype.element_bytes

    @property
    def kv_item_len(self) -> int:
        """The bytes of one layer's K in one page of the first group."""
        return self.item_bytes(self.groups[0], self.groups[0].key_dim)

    def page_bytes(self, group: CacheGroup) -> int:
        return group.num_layers * self.item_bytes(group, sum(group.stored_dims))

    def pool_page_bytes(self, pool: Pool) -> int:
        return sum(self.page_bytes(self.groups[index]) for index in pool.groups)

    @property
    def token_bytes(self) -> int:
        """The bytes that one token takes in all layers, without any recurrent state."""
        paged = (pool for pool in self.pools if not pool.is_state)
        return sum(map(self.pool_page_bytes, paged)) // self.page_size

    def split(self, num_ranks: int) -> tuple["Geometry", ...]:
        """Returns each rank's part of a whole model's cache."""
        return tuple(self._on_rank(rank, num_ranks) for rank in range(num_ranks))

    def _on_rank(self, rank: int, num_ranks: int) -> "Geometry":
        groups = tuple(group.on_rank(rank, num_ranks) for group in self.groups)
        return dataclasses.replace(self, groups=groups)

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
        groups = tuple(map(CacheGroup.from_proto, message.groups))
        layout = Layout(layout_name(message.layout))
        dtype = KvDtype(dtype_name(message.dtype))
        geometry = cls(message.page_size, layout, dtype, groups)
        sizes_are_sane = all(0 < geometry.page_bytes(group) < MAX_PAGE_BYTES for group in groups)
        if not (groups and sizes_are_sane and geometry.to_proto() == message):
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

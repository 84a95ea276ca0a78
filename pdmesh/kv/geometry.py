"""What a cache's bytes mean. Every size in bytes is derived here."""

import dataclasses
import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pdmesh.kv.memo import Memoising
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


class GroupKind(enum.Enum):
    KV = enum.auto()
    """A key and a value for each token and head."""
    LATENT = enum.auto()
    """One key for each token, whose first `value_dim` elements are also its value."""
    STATE = enum.auto()
    """`key_dim` elements for each request and head. Its pages are called slots."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache alike, in one region of memory."""

    num_layers: int
    num_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    """Tokens that a query sees, itself included. Zero for full attention."""
    first_head: int = 0
    kind: GroupKind = GroupKind.KV
    dtype: KvDtype | None = None
    """A state's own type. The other groups have the geometry's."""
    is_draft: bool = False
    """Whether only a drafter reads it. Such a group comes last."""

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def stored_dims(self) -> tuple[int, ...]:
        """Of K, and of V where that is stored."""
        return (self.key_dim, self.value_dim) if self.kind is GroupKind.KV else (self.key_dim,)

    def on_rank(self, rank: int, num_ranks: int) -> "CacheGroup":
        heads = heads_on_rank(self.num_heads, rank, num_ranks)
        return dataclasses.replace(self, first_head=heads.start, num_heads=len(heads))

    def to_proto(self) -> kv_pb2.CacheGroup:
        paged = "SLIDING_WINDOW" if self.window else "FULL"
        kind = paged if self.kind is GroupKind.KV else self.kind.name
        return kv_pb2.CacheGroup(
            kind=kv_pb2.CacheKind.Value(f"CACHE_KIND_{kind}"),
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            window=self.window,
            first_head=self.first_head,
            dtype=kv_pb2.KvDtype.Value(
                f"KV_DTYPE_{self.dtype.name if self.dtype else 'UNSPECIFIED'}"
            ),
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
            *(message.num_layers, message.num_heads, message.key_dim, message.value_dim),
            window=message.window if kind is GroupKind.KV else 0,
            first_head=message.first_head,
            kind=kind,
            dtype=KvDtype(dtype_name(message.dtype)) if kind is GroupKind.STATE else None,
            is_draft=message.is_draft,
        )


def heads_on_rank(num_heads: int, rank: int, num_ranks: int) -> range:
    """Where ranks outnumber heads, neighbouring ranks hold the same one."""
    first = rank * num_heads // num_ranks
    return range(first, first + max(1, num_heads // num_ranks))


@dataclass(frozen=True)
class Pool:
    """Groups that keep the same tokens, and so share page numbers."""

    groups: tuple[int, ...]
    window: int
    is_state: bool

    @property
    def name(self) -> str:
        return "state" if self.is_state else "window" if self.window else "kv"

    def first_live_token(self, num_tokens: int) -> int:
        """The first that the token after these will attend to."""
        return max(0, num_tokens + 1 - self.window) if self.window else 0


@dataclass(frozen=True)
class Geometry(Memoising):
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
                sizes += [("the model's head size", d) for d in (group.key_dim, group.value_dim)]
        for name, size in sizes:
            if size % self.vector_len:
                raise ValueError(
                    f"--kv-layout vectorized_5d with {self.dtype} needs {name} to be a multiple "
                    f"of {self.vector_len}, and it is {size}"
                )

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        members: dict[tuple[int, bool], list[int]] = {}
        for index, group in enumerate(self.groups):
            members.setdefault((group.window, group.kind is GroupKind.STATE), []).append(index)
        return tuple(Pool(tuple(groups), *key) for key, groups in members.items())

    @cached_property
    def state_pool(self) -> int | None:
        return next((index for index, pool in enumerate(self.pools) if pool.is_state), None)

    def storing(self, group: CacheGroup) -> "Geometry":
        """The geometry of that group alone. A state is stored as a page of one token."""
        if group.kind is GroupKind.STATE:
            return Geometry(1, Layout.NHD, group.dtype or self.dtype, (group,))
        return Geometry(self.page_size, self.layout, self.dtype, (group,))

    @property
    def vector_len(self) -> int:
        """X of the `vectorized_5d` layout."""
        return VECTOR_BYTES // self.dtype.element_bytes

    def item_bytes(self, group: CacheGroup, head_dim: int) -> int:
        """Bytes of one page of one layer's K or V."""
        own = self.storing(group)
        return own.page_size * group.num_heads * head_dim * own.dtype.element_bytes

    @property
    def kv_item_len(self) -> int:
        return self.item_bytes(self.groups[0], self.groups[0].key_dim)

    def page_bytes(self, group: CacheGroup) -> int:
        return group.num_layers * self.item_bytes(group, sum(group.stored_dims))

    def pool_page_bytes(self, pool: Pool) -> int:
        return sum(self.page_bytes(self.groups[index]) for index in pool.groups)

    @property
    def token_bytes(self) -> int:
        paged = (pool for pool in self.pools if not pool.is_state)
        return sum(map(self.pool_page_bytes, paged)) // self.page_size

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
        groups = tuple(map(CacheGroup.from_proto, message.groups))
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

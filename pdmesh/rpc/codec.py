"""Encodes a value as JSON by its declared type, for a process that knows the same type.

Unlike a pickle, the bytes name no class and no function. The receiver's own type says what is made
of them, and a value of another shape is refused. A dataclass's new field needs no change here.
"""

import base64
import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from operator import attrgetter, call
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    Generic,
    NamedTuple,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import orjson
from google.protobuf.message import DecodeError, Message

Value = TypeVar("Value")


class Codec(Generic[Value]):
    def __init__(self, kind: type[Value]) -> None:
        """Raises TypeError if any part of the type has no encoding."""
        self._kind = kind
        self._form = _form_of(cast(Hashable, kind))

    def encode(self, value: Value) -> bytes:
        """Bytes by themselves are sent as they are."""
        return value if isinstance(value, bytes) else orjson.dumps(self._form.dump(value))

    def decode(self, data: bytes) -> Value:
        """Raises ValueError unless the bytes are a value of this type."""
        try:
            return cast(Value, data if self._kind is bytes else self._form.load(orjson.loads(data)))
        except (TypeError, ValueError, DecodeError) as error:
            raise ValueError(f"the bytes are no {self._kind}: {error}") from None


class _Form(NamedTuple):
    """Turns a type's values into JSON's numbers, texts and lists, and back."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


@cache
def _form_of(kind: Any) -> _Form:
    origin = get_origin(kind)
    parts = get_args(kind)
    if kind in (int, bool, str, NoneType):
        return _Form(_unchanged, _checker(kind))
    if kind is float:
        return _Form(repr, float)  # JSON's numbers lack the infinities.
    if kind is bytes:
        return _Form(lambda data: base64.b64encode(data).decode(), base64.b64decode)
    if kind is Path:
        return _Form(str, Path)
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        return _optional(_form_of(parts[0]))
    if origin in (list, Sequence):
        return _many(list, parts[0])
    if origin is tuple:
        return _many(tuple, parts[0]) if parts[-1] is ... else _record(_tuple_of, parts, iter)
    if origin in (dict, Mapping):
        return _mapping(dict, *parts)
    if origin is Counter:
        return _mapping(Counter, parts[0], int)
    if isinstance(kind, type):
        return _form_of_class(kind)
    raise TypeError(f"{kind} has no encoding")


def _form_of_class(kind: type[Any]) -> _Form:
    if issubclass(kind, enum.Enum):
        return _Form(attrgetter("value"), kind)
    if issubclass(kind, Message):
        text = _form_of(bytes)
        return _Form(
            lambda message: text.dump(message.SerializeToString()),
            lambda plain: kind.FromString(text.load(plain)),
        )
    hints = get_type_hints(kind)
    if issubclass(kind, tuple) and hints:
        return _record(kind, list(hints.values()), iter)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        kinds = [hints[name] for name in names]
        get = attrgetter(*names)
        return _record(kind, kinds, get if len(names) > 1 else lambda value: [get(value)])
    raise TypeError(f"{kind} has no encoding")


def _unchanged(value: object) -> object:
    return value


def _tuple_of(*items: object) -> tuple[object, ...]:
    return items


def _checker(kind: type) -> Callable[[Any], Any]:
    def check(plain: Any) -> Any:
        if type(plain) is not kind:
            raise TypeError(f"expected {kind.__name__}, and found {type(plain).__name__}")
        return plain

    return check


_checked_list = _checker(list)


def _optional(form: _Form) -> _Form:
    return _Form(
        lambda value: None if value is None else form.dump(value),
        lambda plain: None if plain is None else form.load(plain),
    )


def _many(container: Callable[[Any], object], kind: Any) -> _Form:
    dump, load = _form_of(kind)
    return _Form(
        list if dump is _unchanged else lambda values: list(map(dump, values)),
        lambda plain: container(map(load, _checked_list(plain))),
    )


def _mapping(container: Callable[[Any], object], key: Any, value: Any) -> _Form:
    """A mapping is a list of pairs, since JSON's keys can only be texts."""
    pairs = _many(dict, tuple[key, value])
    return _Form(
        lambda mapping: pairs.dump(mapping.items()), lambda plain: container(pairs.load(plain))
    )


def _record(
    make: Callable[..., object], kinds: Sequence[Any], fields_of: Callable[[Any], Any]
) -> _Form:
    """A record is a list of its fields, in order."""
    forms = list(map(_form_of, kinds))
    loads = [form.load for form in forms]
    dumps = [(index, form.dump) for index, form in enumerate(forms) if form.dump is not _unchanged]

    def dump(value: object) -> list[object]:
        fields = list(fields_of(value))
        for index, dump_field in dumps:
            fields[index] = dump_field(fields[index])
        return fields

    def load(plain: list[object]) -> object:
        if len(_checked_list(plain)) != len(loads):
            raise ValueError(f"expected {len(loads)} fields, and found {len(plain)}")
        return make(*map(call, loads, plain))

    return _Form(dump, load)

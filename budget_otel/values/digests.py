"""Encodes any value so that equal ones come out the same, in time linear in the objects that it reaches."""

import dataclasses
import hashlib
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any

MAX_OBJECTS = 1_000_000

_SCALARS = (int, float, type(None), bytes, bytearray)
_MAPPINGS = (dict, Mapping)
_SEQUENCES = (list, tuple, ValuesView)
_MAX_DEPTH = 64
_MAX_PINNED = 256
#: An encoding above this size is replaced by its digest, so that an object which is met again costs little.
_LONG = 256
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
#: The classes that frameworks pass to tools, by package.
_INJECTED = {
    "agents": {"RunContextWrapper"},
    "langchain_core": {"BaseCallbackManager", "BaseRunManager"},
    "langgraph": {"Runtime", "ToolRuntime"},
    "mcp": {"Context", "RequestContext"},
    "pydantic_ai": {"RunContext"},
}
_identities: dict[int, bytes] = {}
_pinned: deque[object] = deque()


class Encoder:
    """For the arguments of one call. Each object is visited once, however many others refer to it."""

    def __init__(self) -> None:
        #: By address. The objects are kept too, so that no other gets the address meanwhile.
        self._seen: dict[int, bytes] = {}
        self._kept: list[object] = []
        self._too_deep: deque[object] = deque()

    def encode(self, value: Any) -> bytes:
        parts = [self._encode(value, 0)]
        while self._too_deep:
            parts.append(self._structure(self._too_deep.popleft(), 0))
        return b"".join(parts)

    def _encode(self, value: Any, depth: int) -> bytes:
        if isinstance(value, str):
            if len(value) <= _LONG:
                return _text(value)
        elif isinstance(value, _SCALARS) and not (
            isinstance(value, bytes | bytearray) and len(value) > _LONG
        ):
            return _scalar(value)
        if (address := id(value)) in self._seen:
            return self._seen[address]
        if len(self._kept) >= MAX_OBJECTS:
            raise ValueError(f"repeats cannot compare arguments that reach over {MAX_OBJECTS:,} objects")
        self._kept.append(value)
        if depth > _MAX_DEPTH:
            self._too_deep.append(value)
            encoded = b"@%d;" % len(self._kept)
        else:
            self._seen[address] = b"^%d;" % depth  # What it is to anything inside it that refers back.
            encoded = self._structure(value, depth + 1)
        self._seen[address] = encoded = (
            encoded if len(encoded) <= _LONG else b"#" + hashlib.sha256(encoded).digest()
        )
        return encoded

    def _structure(self, value: Any, depth: int) -> bytes:
        encode = self._encode
        if isinstance(value, _MAPPINGS):
            return b"{%b}" % b"".join(sorted([encode(k, depth) + encode(v, depth) for k, v in value.items()]))
        if isinstance(value, _SEQUENCES):
            return b"[%b]" % b"".join([encode(item, depth) for item in value])
        if isinstance(value, str | bytes | bytearray):
            return _text(value) if isinstance(value, str) else _scalar(value)
        if isinstance(value, Set):
            return b"<%b>" % b"".join(sorted([encode(item, depth) for item in value]))
        return self._object(value, depth)

    def _object(self, value: Any, depth: int) -> bytes:
        kind: Any = type(value)
        if any(
            each.__name__ in _INJECTED.get(each.__module__.partition(".")[0], ()) for each in kind.__mro__
        ):
            return b"injected;"  # It differs on every call, and the model did not choose it.
        if isinstance(value, type | Enum):
            return b"t%a;" % (value,)
        if kind.__eq__ is object.__eq__:
            return identity(value)
        if isinstance(value, Decimal) and value.is_finite():
            return b"d%a;" % value.normalize(_UNROUNDED)
        if dataclasses.is_dataclass(value):
            fields = [
                getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare
            ]
            return self._structure([kind, fields], depth)
        if hasattr(kind, "model_fields"):  # A pydantic model also remembers which fields were given.
            return self._structure([kind, dict(value)], depth)
        try:
            _, *state = value.__reduce_ex__(4)
        except Exception:
            return identity(value)
        return b"o%b" % self._structure(
            [list(part) if isinstance(part, Iterator) else part for part in state], depth
        )


def _text(value: str) -> bytes:
    return b"s%d:%b" % (len(value), value.encode("utf-8", "surrogatepass"))


def _scalar(value: Any) -> bytes:
    if value is None or value is True or value is False:
        return b"%a;" % (value,)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return b"i%x;" % int(value)
    return b"f%a;" % float(value) if isinstance(value, float) else b"b%d:%b" % (len(value), bytes(value))


def identity(value: object) -> bytes:
    """A token for this very object. Its address will not do: the next object may get the same one."""
    address = id(value)
    if address not in _identities:
        try:
            weakref.finalize(value, _identities.pop, address, None)
        except TypeError:
            _pinned.append(value)  # It takes no weak reference, so a strong one keeps its address its own.
            if len(_pinned) > _MAX_PINNED:
                oldest = _pinned.popleft()
                _identities.pop(id(oldest), None)
        return _identities.setdefault(address, os.urandom(16))
    return _identities[address]

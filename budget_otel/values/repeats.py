"""Tells whether two calls have equal arguments, without keeping the arguments."""

import dataclasses
import hashlib
import inspect
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any

_SCALARS = (int, float, type(None), bytes, bytearray)
_MAPPINGS = (dict, Mapping)
_SEQUENCES = (list, tuple, ValuesView)
_MAX_DEPTH = 64
_MAX_PINNED = 256
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_FRAMEWORKS = {"agents", "langchain", "langgraph", "mcp", "pydantic_ai"}
_identities: dict[int, bytes] = {}
_pinned: deque[object] = deque()


class Fingerprinter:
    """Digests the calls of one tool. The digest is the same in every process."""

    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        self._name = name.encode()
        parameters = list(_parameters(function))
        self._positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._receiver = next((p for p in self._positions[:1] if p in ("self", "cls")), None)

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        named = {**self._defaults, **dict(zip(self._positions, args, strict=False)), **kwargs}
        digest = hashlib.sha256(self._name)
        if self._receiver in named:
            digest.update(_identity(named.pop(self._receiver)))
        for name in sorted(named):
            digest.update(f"\0{name!a}".encode())
            digest.update(_encode(named[name], ()))
        for extra in args[len(self._positions) :]:
            digest.update(_encode(extra, ()))
        return digest.hexdigest()[:32]


def _parameters(function: Callable[..., Any] | None) -> Iterator[inspect.Parameter]:
    try:
        if function is not None:
            yield from inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return


def _encode(value: Any, path: tuple[int, ...]) -> bytes:
    if isinstance(value, str):
        return b"s%d:%b" % (len(value), value.encode("utf-8", "surrogatepass"))
    if isinstance(value, _SCALARS):
        return _encode_scalar(value)
    if id(value) in path:
        return b"^%d;" % path.index(id(value))
    if len(path) > _MAX_DEPTH:
        return _identity(value)
    path += (id(value),)
    if isinstance(value, _MAPPINGS):
        return b"{%b}" % b"".join(sorted([_encode(k, path) + _encode(v, path) for k, v in value.items()]))
    if isinstance(value, _SEQUENCES):
        return b"[%b]" % b"".join([_encode(item, path) for item in value])
    if isinstance(value, Set):
        return b"<%b>" % b"".join(sorted([_encode(item, path) for item in value]))
    return _encode_object(value, path)


def _encode_scalar(value: Any) -> bytes:
    if value is None or value is True or value is False:
        return b"%a;" % (value,)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return b"i%x;" % int(value)
    return b"f%a;" % float(value) if isinstance(value, float) else b"b%d:%b" % (len(value), bytes(value))


def _encode_object(value: Any, path: tuple[int, ...]) -> bytes:
    kind: Any = type(value)
    if kind.__module__.partition(".")[0] in _FRAMEWORKS and any(
        word in kind.__name__ for word in ("Context", "Runtime")
    ):
        return b"injected;"  # It differs on every call, and the model did not choose it.
    if isinstance(value, type | Enum):
        return b"t%a;" % (value,)
    if kind.__eq__ is object.__eq__:
        return _identity(value)
    if isinstance(value, Decimal) and value.is_finite():
        return b"d%a;" % value.normalize(_UNROUNDED)
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare]
        return _encode([kind, fields], path)
    if hasattr(kind, "model_fields"):  # A pydantic model also remembers which fields were given.
        return _encode([kind, dict(value)], path)
    try:
        _, *state = value.__reduce_ex__(4)
    except Exception:
        return _identity(value)
    return b"o%b" % _encode([list(part) if isinstance(part, Iterator) else part for part in state], path)


def _identity(value: object) -> bytes:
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

"""Tells whether two calls have equal arguments, without keeping the arguments."""

import hashlib
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from budget_otel.values.digests import Encoder, identity

#: How LangChain marks the parameters that it fills in itself.
_INJECTED = re.compile(r"\bInjected(ToolArg|ToolCallId|State|Store)\b|\bRunnableConfig\b")


class Fingerprinter:
    """Digests the calls of one tool. The digest is the same in every process."""

    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        self._name, self._function = name.encode(), function
        parameters = list(_parameters(function))
        self._positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._receiver = next((p for p in self._positions[:1] if p in ("self", "cls")), None)

    @cached_property
    def _injected(self) -> set[str]:
        """These differ on every call, and the model did not choose them. Names in hints resolve only late."""
        hints = {each.name: each.annotation for each in _parameters(self._function)}
        with suppress(Exception):
            hints |= typing.get_type_hints(self._function, include_extras=True)
        return {name for name, hint in hints.items() if _INJECTED.search(f"{hint} {_markers(hint)}")}

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        named = {**self._defaults, **dict(zip(self._positions, args, strict=False)), **kwargs}
        digest, encoder = hashlib.sha256(self._name), Encoder()
        if self._receiver in named:
            digest.update(identity(named.pop(self._receiver)))
        for name in sorted(named.keys() - self._injected):
            digest.update(f"\0{name!a}".encode())
            digest.update(encoder.encode(named[name]))
        for extra in args[len(self._positions) :]:
            digest.update(encoder.encode(extra))
        return digest.hexdigest()[:32]


def _markers(hint: object) -> list[object]:
    """The classes of an `Annotated` hint's markers, with their bases."""
    return [
        (each if isinstance(each, type) else type(each)).__mro__ for each in getattr(hint, "__metadata__", ())
    ]


def _parameters(function: Callable[..., Any] | None) -> Iterator[inspect.Parameter]:
    try:
        if function is not None:
            yield from inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return

"""Finds the newest tool results in a conversation of any format, and cuts them short."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MARKER = "\n[The rest of this result was cut to fit the budget.]"


class Results(NamedTuple):
    """How a format carries tool results."""

    #: Given an object in a turn, the field that has its result, if it is one.
    field: Callable[[dict[str, Any]], str | None]
    #: A result that is this text.
    of_text: Callable[[str], Any] = str

    def longest(self, turns: Sequence[Any]) -> int:
        """The characters in the longest of the newest results."""
        sizes: list[int] = []
        self._changed(turns, lambda result: sizes.append(len(_spelled(result))))
        return max(sizes, default=0)

    def cut(self, turns: Sequence[Any], keep: int) -> list[Any]:
        def shorten(result: Any) -> Any:
            return result if len(_spelled(result)) <= keep else self.of_text(_text(result)[:keep] + MARKER)

        return self._changed(turns, shorten)

    def _changed(self, turns: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
        """Earlier results stay, and so do any that the model's thinking since then is bound to."""
        found = 0

        def visit(node: Any, depth: int) -> Any:
            nonlocal found
            if isinstance(node, list) and depth:
                return [visit(each, depth - 1) for each in node]
            if not (isinstance(node, dict) and depth):
                return node
            if (field := self.field(node)) in node:
                found += 1
                return {**node, field: change(node[field])}
            return {name: visit(each, depth - 1) for name, each in node.items()}

        changed = list(turns)
        for place in reversed(range(len(turns))):
            before = found
            changed[place] = visit(turns[place], 4)
            if found == before and (found or "signature'" in str(turns[place]).lower()):
                break
        return changed


def _spelled(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _text(result: Any) -> str:
    """Of a list of blocks, the text and data. Attachments go."""
    if not isinstance(result, list):
        return _spelled(result)
    blocks = [each if isinstance(each, dict) else {"text": each} for each in result]
    return "\n".join(_spelled(each[key]) for each in blocks for key in ("text", "json") if key in each)

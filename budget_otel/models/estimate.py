"""Estimates tokens without a tokenizer, and errs high."""

import base64
import re
import string
from contextlib import suppress
from typing import Any, NamedTuple

IMAGE = 5_000
PDF_PAGE = 4_000
#: For what the request only points to: a file, or a conversation that this process has not seen.
UNSEEN = 20_000
#: Providers add instructions of their own to a request that has tools.
TOOL_PROMPT = 600

#: A chat template may add a system prompt of its own.
TEMPLATE = 40
#: The least that is assumed for reasoning that a reply did not show.
HIDDEN_REASONING = 4_096

_SAMPLE = 8_192
_MAX_NODES = 2_000_000

# Twelfths of a token for each byte: prose packs well; digits, capitals and other scripts may not pack at all.
_WEIGHTS = bytes(
    4 if chr(byte) in string.ascii_lowercase + " " else 12 if byte < 128 else 10 for byte in range(256)
)
_IMAGES = {"image", "image_url", "input_image", "computer_screenshot"}
_FILES = {"document", "file", "input_file"}
_SOUNDS = {"audio", "input_audio"}
_MEDIA = _IMAGES | _FILES | _SOUNDS
_SEALED = {"signature", "encrypted_content", "thoughtSignature", "thought_signature", "redactedContent"}
#: Some formats put an attachment under a key of its own, and give it no `type`.
_ATTACHED = {"inlineData", "inline_data", "fileData", "file_data", "image", "document", "video", "audio"}
_NOT_TEXT = _SEALED | _ATTACHED
_FIELDS = {
    *("role", "type", "content", "text", "parts", "id", "name", "input", "output", "arguments", "function"),
    *("tool_use_id", "tool_call_id", "call_id", "tool_calls", "toolUse", "toolUseId", "toolResult"),
    *(
        "functionCall",
        "functionResponse",
        "args",
        "response",
        "status",
        "model",
        "messages",
        "system",
        "tools",
    ),
    *("description", "parameters", "properties", "cache_control", "cachePoint", "ttl", *_NOT_TEXT),
}
_MARKUP = {"text", "input_text", "message", "user", "ephemeral", "default", "5m", "1h"}
_PAGE = re.compile(rb"/Type\s*/Page\b")


class Input(NamedTuple):
    #: The tokens of all but its text. The text is weighed only if it is new.
    other_tokens: int
    texts: list[str]
    #: The dearest cache write that the request asks for: "", "5m" or "1h".
    cache: str = ""
    #: The same for the same content, wherever its cache marks are, and as a string or as a block of text.
    digest: int = 0

    @property
    def tokens(self) -> int:
        return self.other_tokens + text_tokens(" ".join(self.texts))


def text_tokens(text: str) -> int:
    stride = len(text) // _SAMPLE | 1
    # Slices, not single characters, so that no period in the text can match the stride.
    sample = (
        text if stride == 1 else "".join([text[at : at + 128] for at in range(0, len(text), 128 * stride)])
    )
    weights = sample.encode("utf-8", "replace").translate(_WEIGHTS)
    light, foreign = weights.count(4), weights.count(10)
    twelfths = 4 * light + 10 * foreign + 12 * (len(weights) - light - foreign)
    return -(-twelfths * len(text) // (12 * len(sample))) if text else 0


def output_after(seconds: float) -> int:
    """What a fast model may have written in this time."""
    return 256 + int(300 * seconds)


def output_of(received: int, seconds: float, reasons: bool) -> int:
    """The output of a reply that reported none: from the tokens that arrived, or else from the time."""
    if reasons:
        return received + max(HIDDEN_REASONING, output_after(seconds))
    return received or output_after(seconds)


def input_of(body: Any, model: str = "") -> Input:
    """The size of a request, given as JSON-like data."""
    texts: list[str] = []
    others: list[object] = []
    tokens, cache, nodes = 0, "", [body]
    for count, node in enumerate(nodes):
        if isinstance(node, str):
            texts.append(node)
        elif isinstance(node, dict):
            kind = node.get("type")
            if isinstance(kind, str) and kind in _MEDIA and (media := _media(kind, node, model)):
                tokens += media
                others.append(hash(str(node)))
            elif not _NOT_TEXT.isdisjoint(node):
                sizes = {key: _opaque(key, node[key], model) for key in _NOT_TEXT.intersection(node)}
                tokens += sum(sizes.values())
                others += [hash(str(node[key])) for key in sorted(sizes) if sizes[key]]
                nodes += [value for key, value in node.items() if not sizes.get(key)]
                texts += [str(key) for key in node if key not in _FIELDS]
            else:
                tokens += 2 + 2 * len(node)
                nodes += node.values()
                if not _FIELDS.issuperset(node):  # Any other key may be data, or the name of a parameter.
                    texts += [str(key) for key in node if key not in _FIELDS]
            if isinstance(control := node.get("cache_control") or node.get("cachePoint"), dict):
                cache = "1h" if control.get("ttl") == "1h" else cache or "5m"
        elif isinstance(node, list | tuple):
            nodes += node
        elif isinstance(node, int | float):
            tokens += 3
            others.append(node)
        if count > _MAX_NODES:  # A wrapped function's arguments may contain themselves.
            break
    digest = hash((*[each for each in texts if each not in _MARKUP], *others))
    return Input(tokens, texts, cache, digest)


def _opaque(key: str, value: Any, model: str) -> int:
    """The tokens of a field that is not read as text, or 0 if it is after all."""
    if key in _SEALED:
        return len(str(value)) // 3
    if not isinstance(value, dict):
        return 0
    source = value["source"] if isinstance(value.get("source"), dict) else value
    kind = str(value.get("mimeType") or value.get("mime_type") or key).partition("/")[0]
    if data := source.get("data") or source.get("bytes"):
        return _media("audio" if kind == "video" else kind, {"data": data}, model)
    if source.keys().isdisjoint(("fileUri", "file_uri", "s3Location")):
        return 0
    return IMAGE if kind == "image" else UNSEEN


def _media(kind: str, block: dict[str, Any], model: str) -> int:
    """The tokens of an attachment, or 0 if it is text."""
    if kind in _IMAGES:
        return IMAGE * 10 if "4o-mini" in model else IMAGE  # That model counts images at 33 times the rate.
    source = block.get("source") or block.get("file") or block.get("input_audio") or block
    if not isinstance(source, dict) or source.get("type") in ("text", "content"):
        return 0
    data = source.get("data") or source.get("file_data") or source.get("base64")
    if not isinstance(data, str | bytes):
        return UNSEEN if any(key in source for key in ("url", "file_id", "file_url")) else 0
    if kind in _SOUNDS:
        return 100 + len(data) // 100
    with suppress(ValueError):
        content = base64.b64decode(data.rpartition(",")[2]) if isinstance(data, str) else data
        if not content.startswith(b"%PDF"):
            return 1 + text_tokens(content.decode(errors="replace"))
        if pages := len(_PAGE.findall(content)):
            return pages * PDF_PAGE
    return PDF_PAGE + len(data) // 8

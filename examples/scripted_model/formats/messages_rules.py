"""What Anthropic rejects in a Messages request."""

from itertools import groupby

from ..prompt import fingerprints
from ..rejection import Rejection
from .base import check_results
from .messages_prompt import THINKING, blocks_of, conversation, preamble


def check_tool_choice(body):
    if (choice := body.get("tool_choice")) is None:
        return
    if not isinstance(choice, dict) or choice["type"] not in ("auto", "any", "tool", "none"):
        raise Rejection("tool_choice must be an object whose type is auto, any, tool or none")
    if not body.get("tools"):
        raise Rejection("tool_choice may only be specified while providing tools")
    if choice["type"] == "tool" and all(tool.get("name") != choice["name"] for tool in body["tools"]):
        raise Rejection(f"tool_choice names {choice['name']}, which is not among the tools")
    if choice["type"] in ("any", "tool") and (body.get("thinking") or {}).get("type") == "enabled":
        raise Rejection("Thinking may not be enabled when tool_choice forces tool use")


def check_thinking_budget(thinking, cap):
    if not thinking or thinking["type"] != "enabled":
        return
    if thinking["budget_tokens"] < 1024:
        raise Rejection("thinking.budget_tokens must be at least 1024")
    if cap is not None and thinking["budget_tokens"] >= cap:
        raise Rejection("max_tokens must be greater than thinking.budget_tokens")


def check_messages(messages):
    for number, message in enumerate(messages):
        is_prefill = message["role"] == "assistant" and number == len(messages) - 1
        if not message["content"]:
            if is_prefill:
                continue
            raise Rejection(f"messages.{number}: content must be non-empty")
        if any(b["type"] == "text" and not b["text"].strip() for b in blocks_of(message["content"])):
            raise Rejection(f"messages.{number}: text content blocks must be non-empty")
    calls = []
    # Anthropic joins neighbouring messages of one role into one turn.
    for _, turn in groupby(messages, lambda message: message["role"]):
        blocks = [block for message in turn for block in blocks_of(message["content"])]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        check_results(calls, results, "messages")
        if any(block["type"] != "tool_result" for block in blocks[: len(results)]):
            raise Rejection("messages: tool_result blocks must come first in their message")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
    check_results(calls, [], "messages")


def check_thinking_blocks(body):
    """A thinking block's signature is the fingerprint of the prompt that it answered."""
    if not any(
        b["type"] == "thinking" for message in body["messages"] for b in blocks_of(message["content"])
    ):
        return
    if ((body.get("thinking") or {}).get("block_binding") or {}).get(
        "prefix_mismatch_behavior"
    ) == "drop_block":
        return
    pieces = preamble(body) + conversation(body)
    for piece, before in zip(pieces, fingerprints(pieces), strict=False):
        if piece.label.startswith(THINKING) and piece.label != f"{THINKING} {before}":
            raise Rejection(
                "Invalid signature in a thinking block: the system prompt, the tools or an earlier message "
                "has changed since it was written"
            )


def signature(body):
    return fingerprints(preamble(body) + conversation(body))[-1]

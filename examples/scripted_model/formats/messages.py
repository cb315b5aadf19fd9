"""Anthropic's Messages, at Anthropic and on Vertex."""

import json
from dataclasses import replace
from decimal import Decimal

from ..prompt import Piece, spelled
from ..rejection import Rejection
from ..wire import Response, encoded
from . import messages_rules as rules
from . import threads
from .base import Format
from .messages_prompt import conversation, marked, preamble

THOUGHT = "Let me work out what to do next."
US_ONLY_SURCHARGE = Decimal("1.1")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Messages(Format):
    reports = ("cache_read", "cache_write", "cache_write_1h", "web_searches", "steps")

    def check(self):
        self.require("model", "max_tokens")
        # A cap of 0 asks only for the prompt to be cached.
        self.set_cap("max_tokens", self.body["max_tokens"], least=0)
        self.check_prompt()
        self.tier = "fast" if self.body.get("speed") == "fast" else None
        self.surcharge = US_ONLY_SURCHARGE if self.body.get("inference_geo") == "us" else 1

    def check_prompt(self):
        self.betas = {beta.strip() for beta in self.headers.get("anthropic-beta", "").split(",")}
        self.thread = threads.find(self.provider.threads, self.body, self.betas)
        if self.thread:
            self.body = threads.joined(self.thread, self.body)
        self.require("messages")
        rules.check_tool_choice(self.body)
        rules.check_thinking_budget(self.body.get("thinking"), self.cap)
        rules.check_messages(self.body["messages"])
        rules.check_thinking_blocks(self.body)

    def prompt(self):
        body = self.body
        # These sit between the system prompt and the messages, so changing them spoils only cached messages.
        settings = spelled([body.get("tool_choice") or {"type": "auto"}, body.get("thinking")])
        return marked([*preamble(body), Piece("settings", settings, 0), *conversation(body)], body)

    def read_input(self):
        return self.provider.cache.marked(self.model, self.prompt())

    def allowed(self, calls):
        choice = self.body.get("tool_choice") or {"type": "auto"}
        names = {tool.get("name") for tool in self.body.get("tools") or ()}
        names = {"none": (), "tool": (choice.get("name"),)}.get(choice["type"], names)
        calls = [call for call in calls if call[0] in names]
        return calls[:1] if choice.get("disable_parallel_tool_use") else calls

    def fit(self, reply):
        reply = super().fit(reply)
        if not reply.web_searches:
            return reply
        limits = [
            tool.get("max_uses") for tool in self.body.get("tools") or () if tool.get("name") == "web_search"
        ]
        if (self.body.get("tool_choice") or {}).get("type") == "none":
            limits.append(0)
        return replace(reply, web_searches=min(n for n in (reply.web_searches, *limits) if n is not None))

    def usage(self, reply):
        # After a fallback, the top level describes the attempt that was served, not the one that declined.
        usage = token_counts(fallback(reply) or reply)
        if reply.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": reply.reasoning_tokens}
        if reply.web_searches:
            usage["server_tool_use"] = {"web_search_requests": reply.web_searches, "web_fetch_requests": 0}
        if reply.steps:
            usage["iterations"] = self.iterations(reply)
        return usage | {name: self.body[name] for name in ("speed", "inference_geo") if self.body.get(name)}

    def iterations(self, reply):
        entries = [{"type": "message", "model": self.model, **token_counts(reply)}]
        for step in reply.steps:
            model = {} if step.type == "compaction" else {"model": step.model or self.model}
            entries.append({"type": step.type, **model, **token_counts(step)})
        return sorted(
            entries, key=lambda entry: {"compaction": 0, "fallback_message": 2}.get(entry["type"], 1)
        )

    def whole(self, id, reply, usage):
        blocks = [
            {"type": "tool_use", "id": f"{id}_{n}", "name": name, "input": arguments}
            for n, (name, arguments) in enumerate(reply.tools)
        ]
        if reply.text and not blocks:
            blocks.append({"type": "text", "text": reply.text})
        if reply.thinks:
            blocks.insert(
                0, {"type": "thinking", "thinking": THOUGHT, "signature": rules.signature(self.body)}
            )
        if self.body.get("thread"):
            self.hold(id, blocks)
        served = fallback(reply)
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": (served and served.model) or self.model,
            "content": blocks,
            "stop_reason": "max_tokens" if reply.truncated else "tool_use" if reply.tools else "end_turn",
            "stop_sequence": None,
            "usage": usage,
        }

    def hold(self, id, blocks):
        if self.thread:
            self.thread.continued = True
        said = [{"role": "assistant", "content": blocks}] if blocks else []
        body = self.body | {"messages": self.body["messages"] + said}
        self.provider.threads[id] = threads.Thread(body, threads.settings_of(self.body, self.betas))

    def events(self, whole, reply):
        usage = whole["usage"]
        late = ("output_tokens", "output_tokens_details", "server_tool_use", "iterations")
        first = {name: value for name, value in usage.items() if name not in late} | {"output_tokens": 1}
        yield {
            "type": "message_start",
            "message": whole | {"content": [], "stop_reason": None, "usage": first},
        }
        for index, block in enumerate(whole["content"]):
            empty, deltas = cut(block, reply.chunks)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        if reply.usage:
            last = {name: usage[name] for name in late if name in usage}
            yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": last}
        yield {"type": "message_stop"}

    @staticmethod
    def error(rejection):
        usual = "invalid_request_error" if rejection.status < 500 else "api_error"
        error = {"type": ERROR_TYPES.get(rejection.status, usual), "message": rejection.message}
        if rejection.code:
            error["details"] = {"error_code": rejection.code}
        return Response(rejection.status, encoded({"type": "error", "error": error}))


class VertexMessages(Messages):
    def check(self):
        self.require("anthropic_version")
        if "model" in self.body:
            raise Rejection("model: extra inputs are not permitted")
        super().check()


class MessagesCount(Messages):
    only_counts = True
    fields = frozenset(
        {"model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format"}
        | {"cache_control", "compaction", "context_management", "mcp_servers", "speed", "anthropic_version"}
        | {"prefill", "billing_policy", "resumption"}
    )

    def check(self):
        self.accept_only(self.fields)
        self.require("model")
        self.check_prompt()

    def counted(self, tokens):
        return {"input_tokens": tokens}


def fallback(reply):
    return next((step for step in reply.steps if step.type == "fallback_message"), None)


def token_counts(used):
    counts = {
        "input_tokens": used.input_tokens - used.cache_read - used.cache_write,
        "cache_read_input_tokens": used.cache_read,
        "cache_creation_input_tokens": used.cache_write,
        "output_tokens": used.output_tokens,
    }
    if used.cache_write:
        counts["cache_creation"] = {
            "ephemeral_5m_input_tokens": used.cache_write - used.cache_write_1h,
            "ephemeral_1h_input_tokens": used.cache_write_1h,
        }
    return counts


def cut(block, chunks):
    """The fields that a streamed block starts without, and the deltas that fill them."""
    match block["type"]:
        case "text":
            return {"text": ""}, [{"type": "text_delta", "text": block["text"]}] * chunks
        case "thinking":
            return {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block["signature"]},
            ]
        case "tool_use":
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    return {}, []

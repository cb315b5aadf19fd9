"""OpenAI's Responses."""

import json
from dataclasses import replace

from ..prompt import Piece, spelled
from ..rejection import Rejection
from ..wire import SSE, Response, encoded, server_sent
from .base import check_results
from .openai import OpenAIFormat, content_pieces

UNFINISHED = {"output": [], "usage": None, "incomplete_details": None}


class Responses(OpenAIFormat):
    reports = ("cache_read", "cache_write", "web_searches", "file_searches")

    def check(self):
        super().check()
        body = self.body
        for name in ("max_tokens", "max_completion_tokens", "messages", "n"):
            if name in body:
                raise Rejection(f"Unknown parameter: '{name}'", code="unknown_parameter", param=name)
        if "include_usage" in (body.get("stream_options") or {}):
            raise Rejection("Unknown parameter: 'stream_options.include_usage'", code="unknown_parameter")
        self.set_cap("max_output_tokens", body.get("max_output_tokens"), least=16)
        # Unlike Chat, this takes "auto" and "none" with no tools.
        if body.get("tool_choice") not in (None, "auto", "none") and not body.get("tools"):
            raise Rejection("tool_choice can only force a call when tools are specified", param="tool_choice")
        self.check_forced_tool()
        given = body.get("input") or []
        self.items = self.history() + (
            [{"role": "user", "content": given}] if isinstance(given, str) else given
        )
        if not self.items and not body.get("prompt"):
            raise Rejection("input: field required", param="input")
        self.check_items()
        self.set_tier()

    def history(self):
        conversation = self.body.get("conversation")
        self.conversation = conversation["id"] if isinstance(conversation, dict) else conversation
        if not (previous := self.body.get("previous_response_id")):
            return self.provider.conversations.get(self.conversation, [])
        if previous not in self.provider.responses:
            message = f"Previous response with id '{previous}' not found."
            raise Rejection(message, code="previous_response_not_found", param="previous_response_id")
        earlier = self.provider.responses[previous]
        return earlier.items + earlier.result["output"]

    def check_items(self):
        ids = {"function_call": [], "function_call_output": [], "item_reference": []}
        for item in self.items:
            if item.get("type") in ids:
                ids[item["type"]].append(item.get("call_id"))
        # A reference may stand for a call.
        if not ids["item_reference"]:
            check_results(ids["function_call"], ids["function_call_output"], "input")

    def prompt(self):
        pieces = self.tool_pieces() + content_pieces("instructions", self.body.get("instructions"))
        if shape := (self.body.get("text") or {}).get("format"):
            pieces.append(Piece("format", spelled(shape)))
        for item in self.items:
            if "role" in item:
                pieces += content_pieces(item["role"], item.get("content"))
            elif item.get("type") == "function_call":
                pieces.append(Piece("call", item["name"] + item["arguments"]))
            elif item.get("type") == "function_call_output":
                pieces += content_pieces("result", item["output"])
            else:
                pieces.append(Piece("item", spelled(item)))
        return pieces

    def fit(self, reply):
        reply = super().fit(reply)
        most = 0 if self.body.get("tool_choice") == "none" else self.body.get("max_tool_calls")
        if most is None:
            return reply
        web = min(reply.web_searches, most)
        return replace(reply, web_searches=web, file_searches=min(reply.file_searches, most - web))

    def usage(self, reply):
        return {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "input_tokens_details": {
                "cached_tokens": reply.cache_read,
                "cache_write_tokens": reply.cache_write,
            },
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            **self.reported_cost(),
        }

    def whole(self, id, reply, usage):
        return {
            "id": id,
            "object": "response",
            "created_at": 1,
            "model": self.model,
            "status": "incomplete" if reply.truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
            "background": bool(self.body.get("background")),
            "service_tier": self.service_tier,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "output": list(output_items(id, reply)),
            "usage": usage if reply.usage else None,
        }

    def respond(self, id, reply):
        self.result, self.reply = self.edited(id, reply), reply
        if self.body.get("store") is not False:
            self.provider.responses[id] = self
        if self.conversation:
            self.provider.conversations[self.conversation] = self.items + self.result["output"]
        queued = self.body.get("background") and not self.streams
        return self.framed(self.result | UNFINISHED | {"status": "queued"} if queued else self.result, reply)

    def fetch(self, streams):
        """The finished response, as a GET returns it."""
        if streams:
            return Response(200, server_sent(self.events(self.result, self.reply)), SSE)
        return Response(200, encoded(self.result))

    def events(self, whole, reply):
        events = [{"type": "response.created", "response": whole | UNFINISHED | {"status": "in_progress"}}]
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            events += [event | place for event in item_events(item, reply.chunks)]
        events.append({"type": f"response.{whole['status']}", "response": whole})
        return (event | {"sequence_number": n} for n, event in enumerate(events))


class Compact(Responses):
    reports = ("cache_read", "cache_write")

    def check(self):
        for name in ("max_output_tokens", "tool_choice", "stream"):
            if name in self.body:
                raise Rejection(f"Unknown parameter: '{name}'", code="unknown_parameter", param=name)
        super().check()

    def whole(self, id, reply, usage):
        summary = {"type": "compaction", "id": f"cmp_{id}", "encrypted_content": "summary"}
        return {
            "id": id,
            "object": "response.compaction",
            "created_at": 1,
            "output": [summary],
            "usage": usage,
        }

    def respond(self, id, reply):
        return self.framed(self.edited(id, reply), reply)


class ResponsesCount(Responses):
    only_counts = True
    fields = frozenset(
        {"model", "input", "instructions", "conversation", "previous_response_id", "reasoning", "text"}
        | {"tools", "tool_choice", "parallel_tool_calls", "truncation", "personality", "access_programs"}
    )

    def check(self):
        self.accept_only(self.fields)
        super().check()

    def counted(self, tokens):
        return {"object": "response.input_tokens", "input_tokens": tokens}


def output_items(id, reply):
    done = {"status": "completed"}
    if reply.reasoning_tokens:
        yield {"type": "reasoning", "id": f"rs_{id}", "summary": []}
    for n in range(reply.web_searches):
        action = {"type": "search", "query": f"query {n}"}
        yield {"type": "web_search_call", "id": f"ws_{id}_{n}", "action": action, **done}
    for n in range(reply.file_searches):
        yield {"type": "file_search_call", "id": f"fs_{id}_{n}", "queries": [f"query {n}"], **done}
    for n, (name, arguments) in enumerate(reply.tools):
        call = {"call_id": f"{id}_{n}", "name": name, "arguments": json.dumps(arguments)}
        yield {"type": "function_call", "id": f"fc_{id}_{n}", **call, **done}
    if reply.text and not reply.tools:
        text = {"type": "output_text", "text": reply.text, "annotations": []}
        yield {"type": "message", "id": f"m_{id}", "role": "assistant", "content": [text], **done}


def item_events(item, chunks):
    added = {"type": "response.output_item.added", "item": item}
    if item["type"] == "message":
        yield added | {"item": item | {"content": []}}
        for n, part in enumerate(item["content"]):
            yield {"type": "response.content_part.added", "content_index": n, "part": part | {"text": ""}}
            delta = {"content_index": n, "delta": part["text"], "logprobs": []}
            yield from [{"type": "response.output_text.delta", **delta}] * chunks
    elif item["type"] == "function_call":
        yield added | {"item": item | {"arguments": ""}}
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
    else:
        yield added
    yield {"type": "response.output_item.done", "item": item}

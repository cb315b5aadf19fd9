"""OpenAI's Chat Completions, and the Completions that came before it."""

import json
import re

from ..prompt import Piece, spelled
from ..rejection import Rejection
from .base import check_results
from .openai import OpenAIFormat, content_pieces, inputs_of

O_SERIES = re.compile(r"o\d")
REASONING = re.compile(r"o\d|gpt-[5-9](?!.*-chat)")


class Chat(OpenAIFormat):
    reports = ("cache_read", "cache_write", "audio_input", "audio_output")
    object, chunk_object = "chat.completion", "chat.completion.chunk"

    def check(self):
        super().check()
        self.require("messages")
        if self.provider.habit is None:
            self.check_openai_parameters()
        for name in ("max_tokens", "max_completion_tokens"):
            self.set_cap(name, self.body.get(name))
        for name in ("tool_choice", "parallel_tool_calls"):
            if self.body.get(name) is not None and not self.body.get("tools"):
                raise Rejection(f"{name} is only allowed when tools are specified", param=name)
        self.check_forced_tool()
        self.check_messages()
        self.set_tier()
        self.choices = self.body.get("n") or 1

    def check_openai_parameters(self):
        for name, models in (("max_tokens", REASONING), ("parallel_tool_calls", O_SERIES)):
            if self.body.get(name) is not None and models.match(self.model):
                message = f"Unsupported parameter: '{name}' is not supported with this model."
                raise Rejection(message, code="unsupported_parameter", param=name)
        if None not in (self.body.get("max_tokens"), self.body.get("max_completion_tokens")):
            message = "max_tokens and max_completion_tokens cannot be set at the same time"
            raise Rejection(message, code="invalid_parameter_combination", param="max_tokens")

    def check_messages(self):
        calls, results = [], []
        for message in self.body["messages"]:
            if message["role"] == "tool":
                results.append(message["tool_call_id"])
            else:
                if results and message["role"] != "assistant" and self.habit.rejects_closing_message:
                    raise Rejection(f"Unexpected role '{message['role']}' after role 'tool'")
                check_results(calls, results, "messages")
                calls, results = [call["id"] for call in message.get("tool_calls") or ()], []
        check_results(calls, results, "messages")

    def prompt(self):
        pieces = self.tool_pieces()
        if shape := self.body.get("response_format"):
            pieces.append(Piece("format", spelled(shape)))
        for message in self.body["messages"]:
            pieces += content_pieces(message["role"], message.get("content"))
            pieces += [
                Piece("call", spelled(call.get("function", call))) for call in message.get("tool_calls") or ()
            ]
        return pieces

    def allowed(self, calls):
        closed = [message["role"] for message in self.body["messages"][-2:]] == ["tool", "user"]
        return [] if closed and self.habit.heeds_closing_message else super().allowed(calls)

    def usage(self, reply):
        apart = reply.reasoning_tokens if self.habit.reasoning_apart else 0
        usage = {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens - apart,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cache_read, "audio_tokens": reply.audio_input},
            "completion_tokens_details": {
                "reasoning_tokens": reply.reasoning_tokens,
                "audio_tokens": reply.audio_output,
            },
        }
        if reply.cache_write:
            usage["prompt_tokens_details"]["cache_write_tokens"] = reply.cache_write
        return usage | self.reported_cost()

    def whole(self, id, reply, usage):
        stop = "length" if reply.truncated else "tool_calls" if reply.tools else "stop"
        return {
            "id": id,
            "object": self.object,
            "created": 1,
            "model": self.model,
            "service_tier": self.service_tier,
            "choices": [
                {"index": n, **self.said(id, reply), "finish_reason": stop} for n in range(self.choices)
            ],
            **({"usage": usage} if reply.usage else {}),
        }

    def said(self, id, reply):
        calls = [
            {
                "id": f"{id}_{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for n, (name, arguments) in enumerate(reply.tools)
        ]
        content = {"content": None, "tool_calls": calls} if calls else {"content": reply.text}
        return {"message": {"role": "assistant", **content}}

    def deltas(self, choice, reply):
        """A choice in pieces. The last is empty, and goes with the finish reason."""
        calls = enumerate(choice["message"].get("tool_calls") or ())
        deltas = [{"role": "assistant", "tool_calls": [{"index": n, **call}]} for n, call in calls]
        return [{"delta": delta} for delta in (*(deltas or [choice["message"]] * reply.chunks), {})]

    def events(self, whole, reply):
        asked = (self.body.get("stream_options") or {}).get("include_usage")
        unasked = self.habit.always_streams_usage and "usage" in whole
        head = {name: value for name, value in whole.items() if name not in ("choices", "usage")}
        head |= {"object": self.chunk_object, **({"usage": None} if asked else {})}
        for choice in whole["choices"]:
            *deltas, last = ({"index": choice["index"], **delta} for delta in self.deltas(choice, reply))
            for delta in deltas:
                yield head | {"choices": [delta | {"finish_reason": None}]}
            usage = {"usage": whole["usage"]} if unasked and choice is whole["choices"][-1] else {}
            yield head | {"choices": [last | {"finish_reason": choice["finish_reason"]}]} | usage
        if asked and not unasked and "usage" in whole:
            yield head | {"choices": [], "usage": whole["usage"]}
        yield "[DONE]"


class Completions(Chat):
    reports = ()
    object = chunk_object = "text_completion"
    cap = 16

    def check(self):
        OpenAIFormat.check(self)
        self.require("prompt")
        if "max_completion_tokens" in self.body:
            raise Rejection("Unrecognized request argument: max_completion_tokens")
        self.set_cap("max_tokens", self.body.get("max_tokens"), least=0)
        self.choices = (self.body.get("n") or 1) * len(self.prompt())

    def prompt(self):
        return inputs_of(self.body["prompt"])

    def allowed(self, calls):
        return []

    def said(self, id, reply):
        return {"text": reply.text, "logprobs": None}

    def deltas(self, choice, reply):
        return [{"text": text} for text in (*[choice["text"]] * reply.chunks, "")]

"""Bedrock's Converse and ConverseStream."""

import json
import re

from ..prompt import Piece, media, spelled
from ..rejection import Rejection
from ..wire import AWS_EVENTS, Response, aws_frame, encoded
from .base import Format, check_results
from .messages_rules import check_thinking_budget

#: These families take nothing else in a turn that has tool results.
RESULTS_STAND_ALONE = re.compile(r"meta\.llama|mistral\.")
ERROR_TYPES = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


class Converse(Format):
    reports = ("cache_read", "cache_write", "cache_write_1h")

    def check(self):
        self.require("messages")
        self.set_cap("maxTokens", (self.body.get("inferenceConfig") or {}).get("maxTokens"))
        self.thinking = (self.body.get("additionalModelRequestFields") or {}).get("thinking")
        check_thinking_budget(self.thinking, self.cap)
        self.check_tools()
        self.check_messages()

    def check_tools(self):
        config = self.body.get("toolConfig")
        self.tools = config["tools"] if config is not None else []
        self.choice = (config or {}).get("toolChoice") or {"auto": {}}
        if config is not None and not self.tools:
            raise Rejection("toolConfig.tools must have at least 1 member")
        if list(self.choice) not in (["auto"], ["any"], ["tool"]):
            raise Rejection("toolConfig.toolChoice must be one of auto, any and tool")
        if "auto" not in self.choice and (self.thinking or {}).get("type") == "enabled":
            raise Rejection("Thinking may not be enabled when toolChoice forces tool use")

    def check_messages(self):
        calls = []
        for number, message in enumerate(self.body["messages"]):
            if message["role"] != ("user", "assistant")[number % 2]:
                raise Rejection("A conversation must start with the user, and alternate between the roles")
            blocks = message["content"]
            if not blocks or any("text" in block and not block["text"].strip() for block in blocks):
                raise Rejection(f"messages.{number}: content and its text blocks must be non-empty")
            results = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
            check_results(calls, results, f"messages.{number}")
            if any("toolResult" not in block for block in blocks[: len(results)]):
                raise Rejection(f"messages.{number}: toolResult blocks must come first in their message")
            if results and len(blocks) > len(results) and RESULTS_STAND_ALONE.search(self.model):
                raise Rejection(
                    "Conversation blocks and tool result blocks cannot be provided in the same turn."
                )
            calls = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
            if calls and not self.tools:
                raise Rejection("toolConfig must be defined when using toolUse and toolResult content blocks")
        check_results(calls, [], "messages")

    def prompt(self):
        pieces = []
        add_blocks(pieces, "tool", self.tools)
        add_blocks(pieces, "system", self.body.get("system") or ())
        pieces.append(Piece("settings", spelled([self.choice, self.thinking]), 0))
        for message in self.body["messages"]:
            add_blocks(pieces, message["role"], message["content"])
        return pieces

    def read_input(self):
        return self.provider.cache.marked(self.model, self.prompt())

    def allowed(self, calls):
        if "tool" in self.choice:
            return [call for call in calls if call[0] == self.choice["tool"]["name"]]
        # Converse has no way to turn tools off, so all that a client can do is ask.
        last = self.body["messages"][-1]["content"]
        if "auto" in self.choice and "toolResult" in last[0] and any("text" in block for block in last):
            return []
        names = {tool["toolSpec"]["name"] for tool in self.tools if "toolSpec" in tool}
        return [call for call in calls if call[0] in names]

    def usage(self, reply):
        usage = {
            "inputTokens": reply.input_tokens - reply.cache_read - reply.cache_write,
            "outputTokens": reply.output_tokens,
            "totalTokens": reply.input_tokens + reply.output_tokens,
            "cacheReadInputTokens": reply.cache_read,
            "cacheWriteInputTokens": reply.cache_write,
        }
        if reply.cache_write:
            writes = {"1h": reply.cache_write_1h, "5m": reply.cache_write - reply.cache_write_1h}
            usage["cacheDetails"] = [{"ttl": ttl, "inputTokens": n} for ttl, n in writes.items() if n]
        return usage

    def whole(self, id, reply, usage):
        blocks = [
            {"toolUse": {"toolUseId": f"{id}_{n}", "name": name, "input": arguments}}
            for n, (name, arguments) in enumerate(reply.tools)
        ]
        if reply.text and not blocks:
            blocks.append({"text": reply.text})
        return {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": "max_tokens" if reply.truncated else "tool_use" if reply.tools else "end_turn",
            **({"usage": usage} if reply.usage else {}),
            "metrics": {"latencyMs": 1},
        }

    def events(self, whole, reply):
        yield "messageStart", {"role": "assistant"}
        for index, block in enumerate(whole["output"]["message"]["content"]):
            place = {"contentBlockIndex": index}
            if call := block.get("toolUse"):
                start = {"toolUseId": call["toolUseId"], "name": call["name"]}
                yield "contentBlockStart", place | {"start": {"toolUse": start}}
                yield (
                    "contentBlockDelta",
                    place | {"delta": {"toolUse": {"input": json.dumps(call["input"])}}},
                )
            else:
                yield from [("contentBlockDelta", place | {"delta": block})] * reply.chunks
            yield "contentBlockStop", place
        yield "messageStop", {"stopReason": whole["stopReason"]}
        if "usage" in whole:
            yield "metadata", {"usage": whole["usage"], "metrics": whole["metrics"]}

    def respond(self, id, reply):
        whole, headers = self.edited(id, reply), {"x-amzn-requestid": id}
        if self.streams:
            frames = (aws_frame(*event) for event in self.events(whole, reply))
            return Response(200, frames, AWS_EVENTS, headers, reply)
        return Response(200, encoded(whole), headers=headers, reply=reply)

    @staticmethod
    def error(rejection):
        name = rejection.code or ERROR_TYPES.get(rejection.status, "InternalServerException")
        return Response(
            rejection.status, encoded({"message": rejection.message}), headers={"x-amzn-errortype": name}
        )


def add_blocks(pieces, role, blocks):
    for block in blocks:
        if "cachePoint" in block:
            pieces[-1:] = [piece._replace(ttl=block["cachePoint"].get("ttl", "5m")) for piece in pieces[-1:]]
        elif "toolResult" in block:
            add_blocks(pieces, "result", block["toolResult"]["content"])
        elif block.keys() & {"image", "document", "video", "audio"}:
            pieces.append(media(role, block))
        else:
            pieces.append(Piece(role, spelled(block.get("text", block))))

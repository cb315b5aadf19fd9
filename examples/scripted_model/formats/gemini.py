"""Gemini's generateContent, at Google AI and on Vertex."""

import re
from functools import cache

from ..prompt import Piece, media, spelled
from ..rejection import Rejection
from ..wire import SSE, Response, encoded, json_array, server_sent
from .base import Format

STATUSES = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}


class Gemini(Format):
    reports = ("cache_read", "audio_input", "audio_output", "web_searches")

    def check(self):
        self.require("contents")
        config = field(self.body, "generationConfig") or {}
        self.set_cap("maxOutputTokens", field(config, "maxOutputTokens"))
        self.choices = field(config, "candidateCount") or 1
        self.tools = self.body.get("tools") or []
        self.names = {f["name"] for tool in self.tools for f in field(tool, "functionDeclarations") or ()}
        self.calling = field(field(self.body, "toolConfig") or {}, "functionCallingConfig") or {}
        if self.calling and not self.names:
            raise Rejection("Function calling config is set without function_declarations.")
        if field(self.calling, "allowedFunctionNames") and self.calling.get("mode") not in (
            "ANY",
            "VALIDATED",
        ):
            raise Rejection("allowed_function_names needs the function calling mode ANY")
        self.check_contents()

    def check_contents(self):
        calls = 0
        for content in self.body["contents"]:
            if not (parts := content.get("parts")):
                raise Rejection("contents.parts must not be empty.")
            if (responses := count_parts(parts, "functionResponse")) != calls:
                raise Rejection(
                    f"{calls} function call parts are followed by {responses} function response parts"
                )
            calls = count_parts(parts, "functionCall")
        if calls:
            raise Rejection(f"{calls} function call parts are followed by 0 function response parts")

    def prompt(self):
        pieces = content_pieces(field(self.body, "systemInstruction") or {}, "system")
        pieces += [Piece("tool", spelled(tool)) for tool in self.tools]
        return pieces + [piece for content in self.body["contents"] for piece in content_pieces(content)]

    def allowed(self, calls):
        if self.calling.get("mode") == "NONE":
            return []
        names = field(self.calling, "allowedFunctionNames") or self.names
        return [call for call in calls if call[0] in names]

    def usage(self, reply):
        visible = reply.output_tokens - reply.reasoning_tokens
        usage = {
            "promptTokenCount": reply.input_tokens,
            "candidatesTokenCount": visible,
            "thoughtsTokenCount": reply.reasoning_tokens,
            "cachedContentTokenCount": reply.cache_read,
            "totalTokenCount": reply.input_tokens + reply.output_tokens,
            "promptTokensDetails": modalities(reply.input_tokens, reply.audio_input),
            "candidatesTokensDetails": reply.audio_output and modalities(visible, reply.audio_output),
        }
        # Protobuf's JSON leaves out a count of zero.
        return {name: value for name, value in usage.items() if value}

    def whole(self, id, reply, usage):
        parts = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in reply.tools]
        if reply.text and not parts:
            parts.append({"text": reply.text})
        candidate = {
            "content": {"role": "model", **({"parts": parts} if parts else {})},
            "finishReason": "MAX_TOKENS" if reply.truncated else "STOP",
        }
        if reply.web_searches:
            candidate["groundingMetadata"] = {
                "webSearchQueries": [f"query {n}" for n in range(reply.web_searches)]
            }
        return {
            "candidates": [candidate | {"index": n} for n in range(self.choices)],
            **({"usageMetadata": usage} if reply.usage else {}),
            "modelVersion": self.model,
            "responseId": id,
        }

    def events(self, whole, reply):
        if reply.text and not reply.tools:
            unfinished = [
                {"content": each["content"], "index": each["index"]} for each in whole["candidates"]
            ]
            early = whole | {"candidates": unfinished}
            # Every chunk has usage, but only the last one's is complete.
            if "usageMetadata" in whole:
                prompt = whole["usageMetadata"].get("promptTokenCount", 0)
                early["usageMetadata"] = {"promptTokenCount": prompt, "totalTokenCount": prompt}
            yield from [early] * (reply.chunks - 1)
        yield whole

    def framed(self, whole, reply):
        if not self.streams:
            return super().framed(whole, reply)
        if "alt=sse" in self.path:
            return Response(200, server_sent(self.events(whole, reply), "\r\n\r\n"), SSE, reply=reply)
        return Response(200, json_array(self.events(whole, reply)), reply=reply)

    @staticmethod
    def error(rejection):
        status = STATUSES.get(rejection.status, "INTERNAL")
        error = {"code": rejection.status, "message": rejection.message, "status": status}
        return Response(rejection.status, encoded({"error": error}))


class GeminiCount(Gemini):
    only_counts = True

    def check(self):
        # Vertex takes tools and instructions beside the contents; Google AI only inside a whole request.
        if "/publishers/" in self.path:
            self.accept_only({"model", "contents", "tools", "systemInstruction", "generationConfig"})
        else:
            self.accept_only({"model", "contents", "generateContentRequest"})
            if request := self.body.get("generateContentRequest"):
                if "model" not in request:
                    raise Rejection("generateContentRequest.model: field required")
                self.body = request
        super().check()

    def counted(self, tokens):
        return {"totalTokens": tokens}


def field(message, name):
    """Google takes each field in camel case or in snake case."""
    return message.get(name, message.get(snake_case(name)))


@cache
def snake_case(name):
    return re.sub(r"[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def count_parts(parts, kind):
    return sum(field(part, kind) is not None for part in parts)


def content_pieces(content, role="user"):
    role = content.get("role", role)
    return [
        media(role, part)
        if field(part, "inlineData") or field(part, "fileData")
        else Piece(role, spelled(part.get("text", part)))
        for part in content.get("parts", ())
    ]


def modalities(tokens, audio):
    counts = {"TEXT": tokens - audio, "AUDIO": audio}
    return [{"modality": modality, "tokenCount": count} for modality, count in counts.items() if count]

"""Bedrock's InvokeModel, which carries each model family's own format, and its CountTokens."""

import base64
import json

from ..prompt import Piece
from ..rejection import Rejection
from ..wire import AWS_EVENTS, Response, aws_chunk, encoded
from .base import Format
from .converse import Converse
from .embeddings import VECTOR, InputOnly
from .messages import Messages


class Invoke(Format):
    """Bedrock adds its own counts: as headers, or on the last event of a stream."""

    error = staticmethod(Converse.error)

    def respond(self, id, reply):
        whole, headers = self.edited(id, reply), {"x-amzn-requestid": id}
        counts = {
            "input": reply.input_tokens - reply.cache_read - reply.cache_write,
            "output": reply.output_tokens,
        }
        if reply.cache_read or reply.cache_write:
            counts |= {"cache-read-input": reply.cache_read, "cache-write-input": reply.cache_write}
        if not self.streams:
            if reply.usage:
                headers |= {f"x-amzn-bedrock-{name}-token-count": n for name, n in counts.items()}
            return Response(200, encoded(whole), headers=headers, reply=reply)
        events = list(self.events(whole, reply))
        if reply.usage:
            metrics = {f"{camel_case(name)}TokenCount": n for name, n in counts.items()}
            events[-1]["amazon-bedrock-invocationMetrics"] = metrics | {
                "invocationLatency": 1,
                "firstByteLatency": 1,
            }
        return Response(200, map(aws_chunk, events), AWS_EVENTS, headers, reply)


class BedrockMessages(Invoke, Messages):
    def check(self):
        self.require("anthropic_version")
        for name in self.body.keys() & {"model", "stream"}:
            raise Rejection(f"{name}: extra inputs are not permitted")
        Messages.check(self)


class Llama(Invoke):
    cap = 512

    def check(self):
        self.accept_only({"prompt", "max_gen_len", "temperature", "top_p", "images"})
        self.require("prompt")
        self.set_cap("max_gen_len", self.body.get("max_gen_len"))

    def prompt(self):
        return [Piece("prompt", self.body["prompt"])]

    def usage(self, reply):
        return {"prompt_token_count": reply.input_tokens, "generation_token_count": reply.output_tokens}

    def whole(self, id, reply, usage):
        stop = "length" if reply.truncated else "stop"
        return {"generation": reply.text, **(usage if reply.usage else {}), "stop_reason": stop}

    def events(self, whole, reply):
        # The prompt is counted in the first event only, and the generation as it grows.
        prompt_tokens = whole.get("prompt_token_count")
        for n in range(reply.chunks):
            counts = {"prompt_token_count": None if n else prompt_tokens, "generation_token_count": n + 1}
            yield {"generation": whole["generation"], **(counts if reply.usage else {}), "stop_reason": None}
        yield whole | {"generation": "", "prompt_token_count": None}


class TitanEmbeddings(Invoke, InputOnly):
    def check(self):
        self.accept_only({"inputText", "dimensions", "normalize", "embeddingTypes"})
        self.require("inputText")

    def prompt(self):
        return [Piece("input", self.body["inputText"])]

    def usage(self, reply):
        return {"inputTextTokenCount": reply.input_tokens}

    def whole(self, id, reply, usage):
        return {"embedding": VECTOR, **(usage if reply.usage else {})}


class BedrockCount(Format):
    only_counts = True
    error = staticmethod(Converse.error)

    def check(self):
        given = self.body["input"]
        if "converse" in given:
            format, body = Converse, given["converse"]
        else:
            format = Llama if "meta.llama" in self.model else BedrockMessages
            body = json.loads(base64.b64decode(given["invokeModel"]["body"]))
        self.request = format(self.provider, self.path, body, self.headers, self.model, False)
        self.request.check()

    def prompt(self):
        return self.request.prompt()

    def counted(self, tokens):
        return {"inputTokens": tokens}


def camel_case(name):
    first, *rest = name.split("-")
    return first + "".join(word.title() for word in rest)

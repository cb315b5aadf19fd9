"""OpenAI's and Gemini's embeddings."""

from dataclasses import replace

from ..prompt import count
from .base import Format
from .gemini import Gemini, content_pieces
from .openai import OpenAIFormat, inputs_of

VECTOR = [0.5]


class InputOnly(Format):
    """Whatever the script says, an embedding bills no output, and caches nothing."""

    def read_input(self):
        return {"input_tokens": count(self.prompt())}

    def allowed(self, calls):
        return []

    def fit(self, reply):
        return replace(super().fit(reply), output_tokens=0, reasoning_tokens=0)


class Embeddings(InputOnly, OpenAIFormat):
    def check(self):
        OpenAIFormat.check(self)
        self.accept_only({"model", "input", "dimensions", "encoding_format", "user"})
        self.require("input")
        self.inputs = inputs_of(self.body["input"])

    def prompt(self):
        return self.inputs

    def usage(self, reply):
        return {
            "prompt_tokens": reply.input_tokens,
            "total_tokens": reply.input_tokens,
            **self.reported_cost(),
        }

    def whole(self, id, reply, usage):
        data = [{"object": "embedding", "index": n, "embedding": VECTOR} for n in range(len(self.inputs))]
        return {"object": "list", "model": self.model, "data": data, "usage": usage}


class GeminiEmbeddings(InputOnly):
    error = staticmethod(Gemini.error)

    def check(self):
        self.is_batch = ":batchEmbedContents" in self.path
        self.require("requests" if self.is_batch else "content")
        self.contents = [request["content"] for request in self.body.get("requests", [self.body])]

    def prompt(self):
        return [piece for content in self.contents for piece in content_pieces(content)]

    def usage(self, reply):
        return {"promptTokenCount": reply.input_tokens}

    def whole(self, id, reply, usage):
        vectors = [{"values": VECTOR} for _ in self.contents]
        body = {"embeddings": vectors} if self.is_batch else {"embedding": vectors[0]}
        return body | ({"usageMetadata": usage} if reply.usage else {})

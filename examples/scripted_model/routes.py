"""Which format a path speaks."""

import re
from functools import lru_cache
from urllib.parse import unquote

from .formats.bedrock import BedrockCount, BedrockMessages, Llama, TitanEmbeddings
from .formats.chat import Chat, Completions
from .formats.converse import Converse
from .formats.embeddings import Embeddings, GeminiEmbeddings
from .formats.gemini import Gemini, GeminiCount
from .formats.messages import Messages, MessagesCount, VertexMessages
from .formats.responses import Compact, Responses, ResponsesCount

AZURE = r"(/deployments/(?P<model>[^/]+))?"
OPENAI = r"(^|/v1|/openai)"
VERTEX_CLAUDE = r"/publishers/anthropic/models/"
GEMINI = r"/models/(?P<model>[^/:]+):"
BEDROCK_CLAUDE = r"claude|scripted|application-inference-profile"
INVOKE = r"/invoke(?P<stream>-with-response-stream)?"

#: The first pattern that matches the end of a path wins.
ROUTES = {
    r"(^|/v1)/messages": Messages,
    r"/messages/count_tokens": MessagesCount,
    rf"{VERTEX_CLAUDE}count-tokens:rawPredict": MessagesCount,
    rf"{VERTEX_CLAUDE}(?P<model>[^/:]+):(rawPredict|(?P<stream>streamRawPredict))": VertexMessages,
    rf"{AZURE}/chat/completions": Chat,
    rf"{AZURE}/completions": Completions,
    rf"{AZURE}/embeddings": Embeddings,
    rf"{OPENAI}/responses": Responses,
    rf"{OPENAI}/responses/compact": Compact,
    rf"{OPENAI}/responses/input_tokens": ResponsesCount,
    rf"{GEMINI}(generateContent|(?P<stream>streamGenerateContent))": Gemini,
    rf"{GEMINI}(embedContent|batchEmbedContents)": GeminiEmbeddings,
    rf"{GEMINI}countTokens": GeminiCount,
    r"/model/(?P<model>.+)/converse(?P<stream>-stream)?": Converse,
    r"/model/(?P<model>.+)/count-tokens": BedrockCount,
    rf"/model/(?P<model>.*meta\.llama.*){INVOKE}": Llama,
    r"/model/(?P<model>.*amazon\.titan-embed.*)/invoke": TitanEmbeddings,
    rf"/model/(?P<model>.*({BEDROCK_CLAUDE}).*){INVOKE}": BedrockMessages,
}


@lru_cache(1024)
def route(target):
    """(format, the model that the path names, whether the path asks for a stream), or None."""
    path = unquote(target.partition("?")[0])
    for pattern, format in ROUTES.items():
        if match := re.search(pattern + "$", path):
            found = match.groupdict()
            return format, found.get("model"), bool(found.get("stream"))
    return None

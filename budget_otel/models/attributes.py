"""A model call as span attributes: those that SDKs and instrumentors write, and our own."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from budget_otel.models.ask import Ask
from budget_otel.models.estimate import output_after
from budget_otel.models.spend import Model, Spend, number
from budget_otel.values import names

_EMBEDS = {
    "gen_ai.operation.name": {
        "chat": False,
        "text_completion": False,
        "generate_content": False,
        "embeddings": True,
    },
    "openinference.span.kind": {"LLM": False, "EMBEDDING": True},
    "llm.request.type": {"chat": False, "completion": False, "embedding": True},
}
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_TOTAL = ("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total")
_CACHE_READ = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "llm.token_count.prompt_details.cache_write",
)
_MODEL = ("gen_ai.request.model", "llm.request.model_name", "llm.model_name", "embedding.model_name")
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")

#: The names that the GenAI conventions give the price table's providers, where they differ.
_PROVIDER_NAMES = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}

# A span that reports no usage shows nothing of its request but how long that took.
_ASSUMED_INPUT = 1_000


def _first(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((attributes[key] for key in keys if key in attributes), None)


def embeds(attributes: Mapping[str, Any]) -> bool | None:
    """True for an embedding, False for any other model call, and `None` for a span that is neither."""
    for key, kinds in _EMBEDS.items():
        if key in attributes:
            return kinds.get(str(attributes[key]))
    return None


def model_in(attributes: Mapping[str, Any]) -> Model:
    name, provider = _first(attributes, (*_MODEL, "gen_ai.response.model")), _first(attributes, _PROVIDER)
    return Model(str(name), str(provider).lower() if provider else None) if name else Model()


def spend_in(attributes: Mapping[str, Any], seconds: float) -> tuple[Spend, bool, bool]:
    """The usage, with guesses for what is missing; then whether the input and the output were reported."""
    inward, outward = _first(attributes, _INPUT), _first(attributes, _OUTPUT)
    read, written = number(_first(attributes, _CACHE_READ)), number(_first(attributes, _CACHE_WRITE))
    # An output of 0 is believed only beside an input that is.
    inward = number(inward) or (0 if read or written else None)
    outward = 0 if embeds(attributes) or (inward is not None and outward == 0) else number(outward) or None
    most = number(attributes.get("gen_ai.request.max_tokens")) or 2**40
    guess = min(most, output_after(seconds))
    tokens, output = _ASSUMED_INPUT if inward is None else inward, guess if outward is None else outward
    if number(_first(attributes, _TOTAL)) == tokens + output + read + written:
        tokens += read + written
    spend = Spend(tokens, output, read, written, id=attributes.get("gen_ai.response.id"))
    spend.model = attributes.get("gen_ai.response.model")
    return spend, inward is not None, outward is not None


def of_request(ask: Ask, name: str) -> dict[str, str]:
    provider = ask.model.provider or "unknown"
    attributes = {
        "gen_ai.operation.name": ask.operation,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": names.tidy(name),
    }
    if ask.model.url and (host := urlsplit(ask.model.url).hostname):
        attributes["server.address"] = host
    return attributes


def of_reply(spend: Spend) -> dict[str, object]:
    about = {"gen_ai.response.id": spend.id, "gen_ai.response.model": spend.model}
    return {
        "gen_ai.usage.input_tokens": spend.input,
        "gen_ai.usage.output_tokens": spend.output,
        "gen_ai.usage.cache_read.input_tokens": spend.cache_read,
        "gen_ai.usage.cache_write.input_tokens": spend.cache_write,
        **{name: names.tidy(value) for name, value in about.items() if value},
    }

"""Who serves a request, and what that does to its price."""

import re
from functools import lru_cache
from urllib.parse import unquote

from budget_otel.models.prices import REGIONAL
from budget_otel.models.spend import UNKNOWN, Model, Spend
from budget_otel.providers.dialect import Json, Target, obj
from budget_otel.values.usage import MAX_AMOUNT, money

#: The hosts of providers' APIs, by their ids in the price table.
_HOSTS = {
    "anthropic": r"api\.anthropic\.com|claude\.googleapis\.com|aws-external-anthropic[\w.-]*\.aws",
    "aws": r"bedrock(-agent)?(-runtime|-mantle)?(-fips)?\.[\w.-]+\.(amazonaws\.com|api\.aws)",
    "azure": r"(openai|cognitiveservices|services\.ai)\.azure\.com",
    "cohere": r"api\.cohere\.(com|ai)",
    "deepseek": r"api\.deepseek\.com",
    "google": r"(generativelanguage|aiplatform[\w.]*)\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "mistral": r"mistral\.ai",
    "openai": r"api\.openai\.com",
    "openrouter": r"openrouter\.ai",
    "perplexity": r"api\.perplexity\.ai",
    "x-ai": r"api\.x\.ai",
}
_IN_PATH = {
    "aws": re.compile(r"/model/(.+)/(?:invoke|converse)[\w-]*/?$"),
    "google": re.compile(r"/(?:models|tunedModels|endpoints)/([^/:]+):\w+$"),
    "azure": re.compile(r"/openai/deployments/([^/]+)/"),
}
#: Where Vertex and OpenAI serve a model in one region, the newer ones cost more.
_DEARER_IN_REGION = (
    (re.compile(r"/locations/(?!global/)"), re.compile(r"claude-\w+-(4-[5-9]\b|[5-9])")),
    (re.compile(r"//\w+\.api\.openai\.com"), re.compile(r"gpt-(5\.[4-9]|[6-9])")),
)


@lru_cache(maxsize=1024)
def provider_at(origin: str) -> str | None:
    return next((name for name, host in _HOSTS.items() if re.search(rf"[/.-]({host})(:\d+)?$", origin)), None)


def model_at(target: Target, name: str, usual: str) -> Model:
    """The model of a request. `name` is from its body, and `usual` is the provider whose format it is in."""
    return _model_at(target.origin, target.path, name, usual)


@lru_cache(maxsize=1024)
def _model_at(origin: str, path: str, name: str, usual: str) -> Model:
    provider = provider_at(origin)
    for host, pattern in _IN_PATH.items():
        if found := pattern.search(path):
            provider = provider or host
            if host != "azure" or name == UNKNOWN:
                name = unquote(found[1])
    # One model is one price and one set of habits, streamed or not.
    url = origin + re.sub(r"(:\w+|-stream|-with-response-stream)$", "", path)
    regional = any(place.search(url) and model.search(name) for place, model in _DEARER_IN_REGION)
    return Model(name, provider or usual, url or None, (REGIONAL,) if regional else ())


def reported_cost(usage: Json, spend: Spend) -> int | None:
    """What a gateway, xAI or Perplexity says that a request cost. Else what `spend` already has."""
    if isinstance(ticks := usage.get("cost_in_usd_ticks"), int) and 0 < ticks < MAX_AMOUNT:
        return ticks  # A tick is one of our units.
    cost = units(obj(usage, "cost").get("total_cost", usage.get("cost")))
    if cost is not None and usage.get("is_byok"):  # The provider bills the user's own key for the tokens.
        upstream = units(obj(usage, "cost_details").get("upstream_inference_cost"))
        return cost + upstream if upstream else None
    # A cost of 0 is believed only beside counts that are.
    return cost if cost or (cost == 0 and spend.input and spend.output) else spend.cost


def units(dollars: object) -> int | None:
    try:
        return None if dollars is None else money("cost", dollars)
    except (TypeError, ValueError):
        return None

"""Budgets for the OpenAI SDK: `client = budgeted(OpenAI())`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import wrapt
from opentelemetry.context import attach, detach, get_current

from budget_otel.models import prices
from budget_otel.models.call import outside_any_run
from budget_otel.models.http import Exchange, shortened, unmeterable, with_budgeted_copies
from budget_otel.models.policy import Ask
from budget_otel.models.spend import Model, number, variant_of
from budget_otel.runs.context import look_up, run_in, without_run_id
from budget_otel.values.extras import needs_extra

with needs_extra("openai"):
    import openai

__all__ = ["budgeted"]

Client = TypeVar("Client", bound="openai.OpenAI | openai.AsyncOpenAI")

_SPENDS = re.compile(r"/(chat/completions|completions|responses|responses/compact|embeddings)/?$")
_UNMETERABLE = re.compile(r"/(?:(batches|runs|fine_tuning/jobs)|images/\w+|audio/\w+|videos)/?$")
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


# The SDK lets its own errors through. Some versions wrap and retry any other.
class RequestMistake(RuntimeError, openai.OpenAIError): ...


def budgeted(client: Client) -> Client:
    """A copy of an OpenAI client, sync or async, whose requests answer to the enclosing runs."""
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise TypeError(f"budgeted takes an OpenAI client, got {type(client).__name__}")
    prices.warm()
    source: Any = client
    # The SDK has no middleware, and no public way to read the client that it was given.
    http = source._client
    proxy = _Sync if isinstance(client, openai.OpenAI) else _Async
    copy: Client = type(source).copy(source, http_client=http if isinstance(http, proxy) else proxy(http))
    return with_budgeted_copies(copy, budgeted)


class _Sync(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def send(self, request: Any, **options: Any) -> Any:
        with _in_the_sdk(request) as exchange:
            if exchange is None:
                return self.__wrapped__.send(request, **options)
            return exchange.send(lambda: self.__wrapped__.send(exchange.rewritten(request), **options))


class _Async(wrapt.ObjectProxy):  # type: ignore[type-arg]
    async def send(self, request: Any, **options: Any) -> Any:
        await look_up(get_current())
        with _in_the_sdk(request) as exchange:
            if exchange is None:
                return await self.__wrapped__.send(request, **options)
            return await exchange.send_async(
                lambda: self.__wrapped__.send(exchange.rewritten(request), **options)
            )


@contextmanager
def _in_the_sdk(request: Any) -> Iterator["_Exchange | None"]:
    context = get_current()
    token = attach(without_run_id(context))
    try:
        path = request.url.path if request.method == "POST" else ""
        endpoint, paid = _SPENDS.search(path), _UNMETERABLE.search(path)
        run = run_in(context) if endpoint or paid else None
        if (endpoint or paid) and run is None:
            outside_any_run()
        elif paid and run:
            unmeterable(run, context, paid[0], spends_tokens=bool(paid[1]))
        yield _Exchange(context, request, endpoint[1]) if endpoint and run else None
    except RuntimeError as error:
        if type(error) is RuntimeError:
            raise RequestMistake(*error.args) from error
        raise
    finally:
        detach(token)


class _Exchange(Exchange):
    @property
    def mixins(self) -> tuple[type[Exception] | None, ...]:
        return (openai.OpenAIError,)

    def __init__(self, context: Any, request: Any, endpoint: str) -> None:
        self._body = body = json.loads(request.read())
        self._endpoint = endpoint
        self.detached = bool(body.get("background") and not body.get("stream"))
        self._choice = "function_call" if body.get("functions") else "tool_choice"
        tools, choice = body.get("tools") or body.get("functions") or (), body.get(self._choice) or "auto"
        mode = choice if isinstance(choice, str) else choice.get("allowed_tools", choice).get("mode")
        held_by_provider = body.get("conversation") or body.get("prompt" if endpoint == "responses" else "")
        ask = Ask(
            Model(
                str(body.get("model")),
                "openai",
                f"{request.url.scheme}://{request.url.host}",
                variant_of(body),
            ),
            lambda: body,
            cap=next((number(body, name) for name in _CAPS if body.get(name) is not None), None),
            has_tools=bool(tools),
            may_call_tools=mode == "auto" or (mode == "required" and len(tools) > 1),
            continues=body.get("previous_response_id")
            or (json.dumps(held_by_provider) if held_by_provider else None),
            replies=max(number(body, "n"), number(body, "best_of"), 1),
            embedding=endpoint == "embeddings",
            streams=bool(body.get("stream")),
        )
        if endpoint == "responses/compact":  # It takes no cap, and writes less than it reads.
            ask.cap, ask.can_clamp = ask.input.tokens, False
        retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        super().__init__(context, "openai", ask, retry=retry)

    def rewritten(self, request: Any) -> Any:
        body, grant = self._body, self.grant
        changes: dict[str, Any] = {}
        if grant.cap is not None:
            usual = {"responses": _CAPS[1], "completions": _CAPS[2]}.get(self._endpoint, _CAPS[0])
            changes |= dict.fromkeys(
                [name for name in _CAPS if body.get(name) is not None] or [usual], grant.cap
            )
        if grant.tools_off:
            changes[self._choice] = "none"
        elif grant.one_tool_at_a_time and body.get("tools"):
            changes["parallel_tool_calls"] = False
        options = body.get("stream_options") or {}
        wants_usage = any(not account.shadow for account in self.accounts)
        if (
            self.ask.streams
            and "completions" in self._endpoint
            and not options.get("include_usage")
            and wants_usage
        ):
            changes["stream_options"] = {**options, "include_usage": True}
            self.hide_usage = True
        if grant.timeout is not None:
            request.extensions["timeout"] = shortened(request.extensions.get("timeout", {}), grant.timeout)
        if not changes:
            return request
        headers = request.headers.copy()
        headers.pop("content-length", None)
        content = json.dumps(body | changes, separators=(",", ":")).encode()
        return type(request)(
            request.method, request.url, headers=headers, content=content, extensions=request.extensions
        )

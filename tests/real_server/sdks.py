"""The providers' SDKs as they come, with nothing of ours around them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

from budget_otel import BudgetExceeded
from tests.real_server.llama import MODEL
from tests.support import attempt

# Without a system prompt the chat template adds its own, which no estimate of the request can see.
SYSTEM = "You tell stories."
QUESTION = "Write a long story about a dragon."
SCHEMA = {"type": "object", "properties": {}}
MODES = ("sync", "sync-stream", "async", "async-stream")


class Sdk:
    def __init__(self, url, mode):
        self.is_async, self.streams = mode.startswith("async"), mode.endswith("stream")
        self.url = url + self.prefix

    def client(self):
        kind = self.async_client if self.is_async else self.sync_client
        return kind(base_url=self.url, api_key="test", max_retries=0)

    def send(self, client, cap, **extra):
        request = {"model": MODEL, "stream": self.streams, **self.question, **extra}
        return self.endpoint(client).create(**request, **({self.cap_field: cap} if cap else {}))

    def ask(self, cap, drop_after=None, **extra):
        """The reply's text, in the pieces that it came in. A stream is closed after `drop_after` of them."""
        if self.is_async:
            return asyncio.run(self.ask_async(cap, drop_after, **extra))
        with self.client() as client:
            reply = self.send(client, cap, **extra)
            if not self.streams:
                return [self.text(reply)]
            pieces = []
            with reply:
                for event in reply:
                    pieces += filter(None, [self.piece(event)])
                    if len(pieces) == drop_after:
                        break
            return pieces

    async def ask_async(self, cap, drop_after=None, **extra):
        async with self.client() as client:
            reply = await self.send(client, cap, **extra)
            if not self.streams:
                return [self.text(reply)]
            pieces = []
            async with reply:
                async for event in reply:
                    pieces += filter(None, [self.piece(event)])
                    if len(pieces) == drop_after:
                        break
            return pieces

    def ask_at_once(self, times, cap):
        """The reply or the refusal of each request, made from threads or from tasks."""

        async def one():
            try:
                return await self.ask_async(cap)
            except BudgetExceeded as refusal:
                return refusal

        async def together():
            return await asyncio.gather(*(one() for _ in range(times)))

        if self.is_async:
            return asyncio.run(together())
        with ThreadPoolExecutor(times) as pool:
            return list(pool.map(lambda _: attempt(self.ask, cap), range(times)))


class Chat(Sdk):
    sync_client, async_client, prefix = openai.OpenAI, openai.AsyncOpenAI, "/v1"
    cap_field = "max_completion_tokens"
    question = {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]}  # noqa: RUF012
    tool = {"type": "function", "function": {"name": "search", "parameters": SCHEMA}}  # noqa: RUF012

    def endpoint(self, client):
        return client.chat.completions

    def text(self, reply):
        return reply.choices[0].message.content

    def piece(self, chunk):
        return chunk.choices[0].delta.content


class Responses(Sdk):
    sync_client, async_client, prefix = openai.OpenAI, openai.AsyncOpenAI, "/v1"
    cap_field = "max_output_tokens"
    question = {"instructions": SYSTEM, "input": QUESTION}  # noqa: RUF012
    tool = {"type": "function", "name": "search", "parameters": SCHEMA}  # noqa: RUF012

    def endpoint(self, client):
        return client.responses

    def text(self, reply):
        return reply.output_text

    def piece(self, event):
        return event.delta if event.type == "response.output_text.delta" else None


class Messages(Sdk):
    sync_client, async_client, prefix = anthropic.Anthropic, anthropic.AsyncAnthropic, ""
    cap_field = "max_tokens"
    question = {"system": SYSTEM, "messages": [{"role": "user", "content": QUESTION}]}  # noqa: RUF012
    tool = {"name": "search", "input_schema": SCHEMA}  # noqa: RUF012

    def endpoint(self, client):
        return client.messages

    def text(self, reply):
        return reply.content[0].text

    def piece(self, event):
        return event.delta.text if event.type == "content_block_delta" else None

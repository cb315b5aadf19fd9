"""The three APIs behind one face, so that one test runs over all of them."""

import asyncio
import json

from budget_otel import BudgetExceeded

#: Dollars for a million tokens: round numbers make the bill easy to check.
PRICES = {"scripted": {"input_mtok": 1, "output_mtok": 10, "cache_read_mtok": "0.1", "cache_write_mtok": 2}}
SCHEMA = {"type": "object", "properties": {}}


class Api:
    def __init__(self, model, wrap=True, **options):
        # A connection cannot outlive its event loop, and tests use many loops.
        options["default_headers"] = {"Connection": "close"}
        self.sync, self.aio = (
            (self.budgeted if wrap else lambda client: client)(
                kind(base_url=model.url, api_key="test", **options)
            )
            for kind in self.kinds()
        )

    def ask(self, text="hi", cap=1000, tools=(), client=None, **extra):
        request = {"model": "scripted", **self.request(text, cap, tools), **extra}
        return self.endpoint(client or self.sync)(**{k: v for k, v in request.items() if v not in (None, [])})

    async def ask_async(self, *args, **kwargs):
        return await self.ask(*args, client=self.aio, **kwargs)

    def whole(self, mode, **kwargs):
        """Make one request in the given mode, and read all of the reply."""

        async def read():
            reply = await self.ask_async(stream="stream" in mode, **kwargs)
            return [event async for event in reply] if "stream" in mode else reply

        if "async" in mode:
            return asyncio.run(read())
        return list(self.ask(stream=True, **kwargs)) if "stream" in mode else self.ask(**kwargs)

    def agent(self, *tools):
        """A plain tool loop. Returns what the tools gave, turn by turn."""
        by_name, turns = {tool.__budget_tool__.name: tool for tool in tools}, []
        while calls := self.calls(self.ask(json.dumps(turns), tools=list(by_name))):
            turns.append([])
            for name in calls:
                try:
                    turns[-1].append(by_name[name]())
                except BudgetExceeded as refusal:
                    turns[-1].append(str(refusal))
            assert len(turns) < 30
        return turns


class Messages(Api):
    cap, off = "max_tokens", {"type": "none"}

    def kinds(self):
        import anthropic

        return anthropic.Anthropic, anthropic.AsyncAnthropic

    def budgeted(self, client):
        from budget_otel.integrations.anthropic import budgeted

        return budgeted(client)

    def endpoint(self, client):
        return client.messages.create

    def request(self, text, cap, tools):
        tools = [{"name": name, "input_schema": SCHEMA} for name in tools]
        return {"messages": [{"role": "user", "content": text}], self.cap: cap, "tools": tools}

    def forcing(self, name):
        return {"type": "tool", "name": name}

    def calls(self, reply):
        return [block.name for block in reply.content if block.type == "tool_use"]


class Chat(Api):
    cap, off = "max_completion_tokens", "none"

    def kinds(self):
        import openai

        return openai.OpenAI, openai.AsyncOpenAI

    def budgeted(self, client):
        from budget_otel.integrations.openai import budgeted

        return budgeted(client)

    def endpoint(self, client):
        return client.chat.completions.create

    def request(self, text, cap, tools):
        tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in tools]
        return {"messages": [{"role": "user", "content": text}], self.cap: cap, "tools": tools}

    def forcing(self, name):
        return {"type": "function", "function": {"name": name}}

    def calls(self, reply):
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()]


class Responses(Chat):
    cap = "max_output_tokens"

    def endpoint(self, client):
        return client.responses.create

    def request(self, text, cap, tools):
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in tools]
        return {"input": text, self.cap: cap, "tools": tools}

    def forcing(self, name):
        return {"type": "function", "name": name}

    def calls(self, reply):
        return [item.name for item in reply.output if item.type == "function_call"]

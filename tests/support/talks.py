"""A hand-written agent loop in each wire format, which keeps its history as a real one does."""

import httpx

from budget_otel import BudgetExceeded
from examples.scripted_model import Reply

SCHEMA = {"type": "object", "properties": {}}
#: Counted and cached by the provider, and always wanting a tool.
GREEDY = Reply(tools=[("look", {})], input_tokens=None, output_tokens=150)
_http = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), timeout=30)


class Talk:
    """`cold` is the dollars for a million input tokens that miss the cache, and `rate` for output."""

    def __init__(self, server, system="Be brief.", cache=False, thread=False):
        self.server, self.system, self.cache, self.thread = server, system, cache, thread
        self.history, self.previous = [self.user("Where is my order?")], None

    def user(self, text):
        return {"role": "user", "content": text}

    def post(self, path, body):
        response = _http.post(self.server.url + path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def converse(self, tool):
        """The model's answer."""
        while True:
            calls, answer = self.ask()
            if not calls:
                return answer
            try:
                result = tool()
            except BudgetExceeded as refusal:
                result = str(refusal)
            self.history.append(self.result(calls[0], result))


class MessagesTalk(Talk):
    rate = 15

    @property
    def cold(self):
        return 3.75 if self.cache else 3

    def ask(self):
        body = {"model": "claude-sonnet-4-5", "max_tokens": 4096, "system": self.system}
        body |= {"messages": self.history, "tools": [{"name": "look", "input_schema": SCHEMA}]}
        body |= {"cache_control": {"type": "ephemeral"}} if self.cache else {}
        content = self.post("/v1/messages", body)["content"]
        self.history.append({"role": "assistant", "content": content})
        return [each["id"] for each in content if "id" in each], content[-1].get("text")

    def result(self, call, result):
        return self.user([{"type": "tool_result", "tool_use_id": call, "content": result}])


class RunnerTalk(MessagesTalk):
    """The SDK's own loop, which keeps the conversation in a thread."""

    def converse(self, tool):
        import anthropic

        @anthropic.beta_tool
        def look() -> str:
            """Look it up."""
            return tool()

        with anthropic.Anthropic(base_url=self.server.url, api_key="test") as client:
            request = {
                "model": "claude-sonnet-4-5",
                "max_tokens": 4096,
                "system": self.system,
                "tools": [look],
            }
            request |= {"cache_control": {"type": "ephemeral"}} if self.cache else {}
            answer = client.beta.messages.tool_runner(**request, messages=self.history).until_done()
        assert any("thread" in each for each in self.server.requests)
        return answer.content[-1].text


class ChatTalk(Talk):
    cold, rate = 2.5, 10

    def ask(self):
        tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        messages = [{"role": "system", "content": self.system}, *self.history]
        reply = self.post("/v1/chat/completions", {"model": "gpt-4o", "messages": messages, "tools": tools})
        message = reply["choices"][0]["message"]
        self.history.append(message)
        return [each["id"] for each in message.get("tool_calls") or ()], message["content"]

    def result(self, call, result):
        return {"role": "tool", "tool_call_id": call, "content": result}


class ResponsesTalk(Talk):
    cold, rate = 2.5, 10

    def ask(self):
        body = {"model": "gpt-4o", "instructions": self.system, "input": self.history}
        body["tools"] = [{"type": "function", "name": "look", "parameters": SCHEMA}]
        reply = self.post(
            "/v1/responses", body | ({"previous_response_id": self.previous} if self.previous else {})
        )
        output = reply["output"]
        self.history, self.previous = ([], reply["id"]) if self.thread else (self.history + output, None)
        calls = [each["call_id"] for each in output if "call_id" in each]
        return calls, None if calls else output[-1]["content"][0]["text"]

    def result(self, call, result):
        return {"type": "function_call_output", "call_id": call, "output": result}


class GeminiTalk(Talk):
    cold, rate = 0.3, 2.5

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def ask(self):
        body = {"contents": self.history, "systemInstruction": {"parts": [{"text": self.system}]}}
        body["tools"] = [{"functionDeclarations": [{"name": "look"}]}]
        content = self.post("/v1beta/models/gemini-2.5-flash:generateContent", body)["candidates"][0][
            "content"
        ]
        self.history.append(content)
        return [each for each in content["parts"] if "functionCall" in each], content["parts"][-1].get("text")

    def result(self, call, result):
        return {
            "role": "user",
            "parts": [{"functionResponse": {"name": "look", "response": {"output": result}}}],
        }


class ConverseTalk(Talk):
    cold, rate = 1, 5

    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def ask(self):
        body = {"messages": self.history, "system": [{"text": self.system}]}
        body["toolConfig"] = {"tools": [{"toolSpec": {"name": "look", "inputSchema": {"json": SCHEMA}}}]}
        path = "/model/global.anthropic.claude-haiku-4-5-20251001-v1:0/converse"
        message = self.post(path, body)["output"]["message"]
        self.history.append(message)
        calls = [each["toolUse"]["toolUseId"] for each in message["content"] if "toolUse" in each]
        return calls, message["content"][-1].get("text")

    def result(self, call, result):
        return {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": call, "content": [{"text": result}]}}],
        }


TALKS = [MessagesTalk, ChatTalk, ResponsesTalk, GeminiTalk, ConverseTalk]
_SAMPLES = {
    "prose": "The parcel left our depot on time, and the carrier expects to deliver it before the weekend. ",
    "code": "def total(rows):\n    return sum(row.price * row.count for row in rows if row.count > 0)\n\n",
    "json": '{"id": 48213, "sku": "KX-2290", "price": 19.95, "tags": ["new", "sale"], "stock": null}, ',
    "russian": "Посылка покинула склад вовремя, и перевозчик доставит её до выходных. ",
    "chinese": "包裹已按时离开仓库。承运人预计在周末之前送达。",
}
KINDS = list(_SAMPLES)


def text(characters, kind="prose"):
    return (_SAMPLES[kind] * (characters // len(_SAMPLES[kind]) + 1))[:characters]

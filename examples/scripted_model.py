"""A model on loopback that follows a script. It speaks Anthropic's Messages and OpenAI's Chat Completions,
Responses and Embeddings, streamed or not. It obeys the output cap and `tool_choice`, and keeps a bill."""

import contextlib
import itertools
import json
import threading
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "Here is what I found so far."


@dataclass
class Reply:
    text: str = ANSWER
    #: (name, arguments) pairs. Those that the request does not allow are dropped, which leaves the text.
    tools: list = field(default_factory=list)
    #: All of the input, cached or not.
    input_tokens: int = 10
    output_tokens: int = 20
    cache_read: int = 0
    cache_write: int = 0
    status: int = 200
    delay: float = 0
    #: For streams: how often the text is sent, what to call after each event, and whether usage is sent.
    chunks: int = 1
    after_event: object = None
    usage: bool = True
    truncated: bool = False


class ScriptedModel(ThreadingHTTPServer):
    """`script` is a `Reply`, a list of them (the last one repeats), or a function of the request's body."""

    request_queue_size = 256
    retry_after_ms = 1

    def __init__(self, script=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = script or Reply()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.billed = [], [], []
        self.ids = itertools.count(1)
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def reply_to(self, body, headers):
        with self.lock:
            turn = len(self.requests)
            self.requests.append(body)
            self.headers.append(headers)
        reply = self.script(body) if callable(self.script) else self.script
        reply = reply[min(turn, len(reply) - 1)] if isinstance(reply, list) else reply
        cap = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
        if cap and reply.output_tokens > cap:
            reply = replace(reply, output_tokens=cap, truncated=True, tools=[])
        reply = replace(reply, tools=[call for call in reply.tools if allows(body, call[0])])
        if reply.status == 200:
            self.billed.append(reply)
        return reply


def allows(body, name):
    """Whether a request lets the model call this tool."""
    choice = body.get("tool_choice")
    if choice in ("none", {"type": "none"}):
        return False
    if isinstance(choice, dict) and (forced := choice.get("function", choice).get("name")):
        return name == forced
    if "tools" in body:
        return any(tool.get("function", tool).get("name") == name for tool in body["tools"])
    return "previous_message_id" in (body.get("thread") or {})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        data = self.rfile.read(size := int(self.headers["Content-Length"]))
        if len(data) < size:
            raise ConnectionResetError("the request was cancelled")
        body = json.loads(data)
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        if endpoint not in FORMATS:
            return self.send(200, {"input_tokens": 1})
        reply = self.server.reply_to(body, dict(self.headers))
        time.sleep(reply.delay)
        if reply.status != 200:
            return self.send(reply.status, {"type": "error", "error": {"type": "api_error", "message": "no"}})
        whole, events = FORMATS[endpoint](f"id_{next(self.server.ids)}", body, reply)
        return self.stream(events, reply) if body.get("stream") else self.send(200, whole)

    def send(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("retry-after-ms", self.server.retry_after_ms)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events, reply):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number, event in enumerate(events):
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            data = f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            if reply.after_event:
                reply.after_event(number)
        self.wfile.write(b"0\r\n\r\n")

    def end_headers(self):
        if self.close_connection:
            self.send_header("Connection", "close")
        super().end_headers()

    def log_message(self, *args):
        pass


def messages(id, body, reply):
    usage = {
        "input_tokens": reply.input_tokens - reply.cache_read - reply.cache_write,
        "cache_read_input_tokens": reply.cache_read,
        "cache_creation_input_tokens": reply.cache_write,
        "output_tokens": reply.output_tokens,
    }
    blocks = [
        {"type": "tool_use", "id": f"{id}_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(reply.tools)
    ] or [{"type": "text", "text": reply.text}]
    stop = "max_tokens" if reply.truncated else "tool_use" if reply.tools else "end_turn"
    whole = {"id": id, "type": "message", "role": "assistant", "model": body["model"], "stop_sequence": None}

    def events():
        start = {**whole, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
        yield {"type": "message_start", "message": start}
        for index, block in enumerate(blocks):
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": reply.text}] * reply.chunks
            else:
                empty = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        if reply.usage:
            last = {"output_tokens": reply.output_tokens}
            yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": last}
        yield {"type": "message_stop"}

    return {**whole, "content": blocks, "stop_reason": stop, "usage": usage}, events()


def completions(id, body, reply):
    usage = {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cache_read},
    }
    calls = [
        {
            "id": f"{id}_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(reply.tools)
    ]
    message = {
        "role": "assistant",
        **({"content": None, "tool_calls": calls} if calls else {"content": reply.text}),
    }
    stop = "length" if reply.truncated else "tool_calls" if calls else "stop"
    whole = {"id": id, "object": "chat.completion", "created": 1, "model": body["model"]}

    def events():
        wanted = (body.get("stream_options") or {}).get("include_usage")
        chunk = {**whole, "object": "chat.completion.chunk", **({"usage": None} if wanted else {})}
        deltas = [{"role": "assistant", "tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls)]
        for delta in deltas or [message] * reply.chunks:
            yield {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": stop}]}
        if wanted and reply.usage:
            yield {**chunk, "choices": [], "usage": usage}
        yield "[DONE]"

    choices = [{"index": 0, "message": message, "finish_reason": stop}]
    return {**whole, "choices": choices, **({"usage": usage} if reply.usage else {})}, events()


def responses(id, body, reply):
    usage = {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_tokens_details": {"cached_tokens": reply.cache_read, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    call = {"type": "function_call", "status": "completed"}
    items = [
        {
            **call,
            "id": f"fc_{id}_{n}",
            "call_id": f"{id}_{n}",
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for n, (name, arguments) in enumerate(reply.tools)
    ] or [{"type": "message", "id": f"m_{id}", "role": "assistant", "status": "completed", "content": [text]}]
    status = "incomplete" if reply.truncated else "completed"
    start = {"id": id, "object": "response", "created_at": 1, "model": body["model"], "output": []}
    start |= {
        "status": "in_progress",
        "usage": None,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    whole = {**start, "status": status, "output": items, "usage": usage if reply.usage else None}
    whole["incomplete_details"] = {"reason": "max_output_tokens"} if reply.truncated else None

    def events():
        yield {"type": "response.created", "response": start}
        for index, item in enumerate(items):
            place = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "message":
                yield {"type": "response.output_item.added", **place, "item": {**item, "content": []}}
                place["content_index"] = 0
                yield {"type": "response.content_part.added", **place, "part": {**text, "text": ""}}
                delta = {"type": "response.output_text.delta", **place, "delta": reply.text, "logprobs": []}
                yield from [delta] * reply.chunks
            else:
                yield {"type": "response.output_item.added", **place, "item": {**item, "arguments": ""}}
                yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            yield {"type": "response.output_item.done", **place, "item": item}
        yield {"type": f"response.{status}", "response": whole}

    return whole, ({**event, "sequence_number": n} for n, event in enumerate(events()))


def embeddings(id, body, reply):
    usage = {"prompt_tokens": reply.input_tokens, "total_tokens": reply.input_tokens}
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    return {"object": "list", "model": body["model"], "data": data, "usage": usage}, ()


FORMATS = {format.__name__: format for format in (messages, completions, responses, embeddings)}

"""What the formats share."""

from dataclasses import replace

from ..models import longest_reply
from ..rejection import Rejection
from ..wire import SSE, Response, encoded, server_sent

#: The `Reply` fields that only some formats can report. The others neither report nor bill them.
EXTRAS = {
    "cache_read": 0,
    "cache_write": 0,
    "cache_write_1h": 0,
    "audio_input": 0,
    "audio_output": 0,
    "web_searches": 0,
    "file_searches": 0,
    "steps": (),
}


class Format:
    """One request. A format supplies `check`, `prompt`, `usage`, `whole` and, if it streams, `events`."""

    #: A counting endpoint supplies `check`, `prompt` and `counted`.
    only_counts = False
    reports = ()
    #: `check` sets these where the request does. `tier` names a nested table of the model's prices.
    cap = None
    choices = 1
    tier = None
    surcharge = 1
    #: Dollars, once the reply is billed.
    cost = None

    def __init__(self, provider, path, body, headers, model, streams):
        self.provider, self.path, self.body, self.headers = provider, path, body, headers
        self.model = model or body.get("model")
        self.streams = streams or bool(body.get("stream"))

    def check(self):
        """Raises `Rejection` for a broken rule."""
        raise NotImplementedError

    def prompt(self):
        """The list of `Piece` that the model reads."""
        raise NotImplementedError

    def usage(self, reply):
        raise NotImplementedError

    def whole(self, id, reply, usage):
        """The body of the response."""
        raise NotImplementedError

    def events(self, whole, reply):
        """That body, cut into a stream."""
        raise NotImplementedError

    def allowed(self, calls):
        """Those of the script's tool calls that the request lets the model make."""
        return []

    def read_input(self):
        return self.provider.cache.automatic(self.model, self.prompt())

    def require(self, *names):
        for name in names:
            if (self.model if name == "model" else self.body.get(name)) in (None, []):
                raise Rejection(f"{name}: field required", param=name)

    def accept_only(self, names):
        for name in self.body.keys() - names:
            raise Rejection(f"{name}: extra inputs are not permitted", param=name)

    def set_cap(self, name, cap, least=1):
        if cap is None:
            return
        if type(cap) is not int or cap < least:
            raise Rejection(f"{name} must be an integer of at least {least}, not {cap!r}", param=name)
        if (longest := longest_reply(self.model)) and cap > longest:
            raise Rejection(f"{name} is too large: {cap} > {longest}, the most for {self.model}", param=name)
        self.cap = cap

    def fit(self, reply):
        """The script's reply as this request gets it, and is billed for it."""
        changes = {"tools": self.allowed(reply.tools) if reply.tools else []}
        if reply.input_tokens is None:
            with self.provider.lock:
                changes |= self.read_input()
        changes |= {name: nothing for name, nothing in EXTRAS.items() if name not in self.reports}
        output, reasoning = reply.output_tokens, reply.reasoning_tokens
        if self.cap is not None and output > self.cap:
            output, reasoning = self.cap, min(reasoning, self.cap)
            changes |= {"truncated": True, "tools": [], "text": reply.text if reasoning < output else ""}
        changes.setdefault("audio_output", min(reply.audio_output, max(output - reasoning, 0)) * self.choices)
        return replace(
            reply, output_tokens=output * self.choices, reasoning_tokens=reasoning * self.choices, **changes
        )

    def respond(self, id, reply):
        return self.framed(self.edited(id, reply), reply)

    def edited(self, id, reply):
        usage = self.usage(reply) if reply.usage_override is None else reply.usage_override
        whole = self.whole(id, reply, usage)
        changed = reply.edit(whole) if reply.edit else None
        return whole if changed is None else changed

    def framed(self, whole, reply):
        if self.streams:
            return Response(200, server_sent(self.events(whole, reply)), SSE, reply=reply)
        return Response(200, encoded(whole), reply=reply)

    @staticmethod
    def error(rejection):
        """In OpenAI's shape."""
        kind = "invalid_request_error" if rejection.status < 500 else "server_error"
        error = {"message": rejection.message, "type": kind, "param": rejection.param, "code": rejection.code}
        return Response(rejection.status, encoded({"error": error}))


def check_results(calls, results, where):
    """Each tool call has one result, and each result its call."""
    if missing := [id for id in calls if id not in results]:
        raise Rejection(f"{where}: tool calls have no result: {', '.join(missing)}")
    if stray := [id for id in results if id not in calls or results.count(id) > calls.count(id)]:
        raise Rejection(f"{where}: tool results have no call of their own: {', '.join(stray)}")

"""The provider without its HTTP: it checks a request, takes the script's next reply, and bills it."""

import itertools
import json
import re
import threading
from dataclasses import replace
from decimal import Decimal

from . import billing, sigv4
from .cache import Cache
from .formats.base import Format
from .habits import HABITS
from .prompt import count
from .rejection import Rejection
from .reply import Reply
from .routes import route
from .wire import Response, encoded


class Provider:
    """`script` is a `Reply`, a list of them (the last one repeats), or a function of the request's body."""

    def __init__(self, script=None, *, habit=None, prices=None):
        if habit not in HABITS:
            raise ValueError(f"habit must be one of {list(HABITS)}")
        self.script = script or Reply()
        #: Which OpenAI-compatible server to act like: a key of `habits.HABITS`.
        self.habit = habit
        #: Prices by model, which come before those in `models.PRICES`.
        self.prices = dict(prices or {})
        #: The model behind each Azure deployment.
        self.deployments = {}
        #: The tier of an OpenAI request that names none, or "auto".
        self.default_tier = "default"
        #: Whether the counting endpoints exist.
        self.counts_tokens = True

        #: Side by side, for each model request that broke no rule: its body, headers, and path with query.
        self.requests, self.headers, self.paths = [], [], []
        #: Side by side, for each of those that was answered with a 200: the reply as given, and its dollars.
        self.billed, self.bills = [], []
        #: Input and output tokens billed, those of steps included.
        self.tokens = 0
        #: (status, message) for each request that broke a rule.
        self.rejected = []
        #: The body of each request to a counting endpoint, even if that is turned off.
        self.counted = []
        #: (path, bytes) for every other POST.
        self.others = []

        self.threads, self.responses, self.conversations = {}, {}, {}
        self.cache = Cache()
        self.ids = itertools.count(1)
        self.lock = threading.Lock()

    @property
    def bill(self):
        return sum(self.bills, Decimal(0))

    def forget_threads(self):
        self.threads.clear()

    def forget_cache(self):
        self.cache = Cache()

    def post(self, path, data, headers=()):
        headers = dict(headers)
        lowered = {name.lower(): value for name, value in headers.items()}
        format, model, streams = route(path) or (Format, None, False)
        try:
            sigv4.verify("POST", path, lowered, data)
            if format is Format:
                self.others.append((path, data))
                return Response(200, b"{}")
            body = parsed(data)
            if format.only_counts:
                self.counted.append(body)
                if not self.counts_tokens:
                    return format.error(Rejection("Not found", 404))
            request = format(self, path, body, lowered, model, streams)
            check(request)
        except Rejection as rejection:
            self.rejected.append((rejection.status, rejection.message))
            return format.error(rejection)
        return self.count(request) if format.only_counts else self.answer(request, body, headers)

    def get(self, path):
        """Only a stored Response can be fetched."""
        match = re.search(r"/responses/([^/?]+)(\?|$)", path)
        if not match or match[1] not in self.responses:
            return Format.error(Rejection("Not found", 404))
        return self.responses[match[1]].fetch(streams="stream=true" in path)

    def count(self, request):
        # A count agrees with the next reply's bill. A script that is a function is not asked, since calling
        # it may use up a turn.
        scripted = None if callable(self.script) else pick(self.script, len(self.requests)).input_tokens
        tokens = count(request.prompt()) if scripted is None else scripted
        return Response(200, encoded(request.counted(tokens)))

    def answer(self, request, body, headers):
        with self.lock:
            turn = len(self.requests)
            self.requests.append(body)
            self.headers.append(headers)
            self.paths.append(request.path)
        reply = pick(self.script(body) if callable(self.script) else self.script, turn)
        if reply.status != 200:
            return replace(request.error(Rejection("no", reply.status)), reply=reply)
        reply = request.fit(reply)
        tokens, fees = billing.cost(reply, request.model, request.tier, self.prices)
        request.cost = tokens * request.surcharge + fees
        # The bill comes before the first byte, so a client that hangs up still pays in full.
        with self.lock:
            self.billed.append(reply)
            self.bills.append(request.cost)
            self.tokens += sum(used.input_tokens + used.output_tokens for used in (reply, *reply.steps))
        return request.respond(f"id_{next(self.ids)}", reply)


def pick(script, turn):
    return script[min(turn, len(script) - 1)] if isinstance(script, list) else script


def parsed(data):
    try:
        body = json.loads(data)
    except ValueError as error:
        raise Rejection(f"The body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise Rejection("The body must be a JSON object")
    return body


def check(request):
    try:
        request.check()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Rejection(f"The request does not fit the schema: {error!r}") from error


def wire_bytes(path, body, reply=None, *, habit=None):
    """The body of the response to one request, with no server. Raises `Rejection` if it breaks a rule."""
    provider = Provider(reply, habit=habit)
    content = provider.post(path, encoded(body)).content
    for status, message in provider.rejected:
        raise Rejection(message, status)
    return content if isinstance(content, bytes) else b"".join(content)

"""What a script is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

ANSWER = "Here is what I found so far."


@dataclass
class Step:
    """Work that Anthropic bills beside the reply's own tokens, and lists in `usage.iterations`."""

    #: "compaction", "advisor_message" or "fallback_message".
    type: str
    #: All of the input, cached or not.
    input_tokens: int = 0
    output_tokens: int = 0
    #: None is the request's model.
    model: str | None = None
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0


@dataclass
class Reply:
    text: str = ANSWER
    #: (name, arguments) pairs. Those that the request does not allow are dropped, which leaves the text.
    tools: list = field(default_factory=list)
    #: All of the input, cached or not. With None, the server counts the request and fills the cache fields.
    input_tokens: int | None = 10
    #: All of the output of one choice.
    output_tokens: int = 20
    cache_read: int = 0
    cache_write: int = 0
    status: int = 200
    delay: float = 0
    #: For streams: how often the text is sent, what to call after each event, and whether usage is sent.
    chunks: int = 1
    after_event: Callable | None = None
    usage: bool = True
    truncated: bool = False

    #: The part of `cache_write` that is kept for an hour.
    cache_write_1h: int = 0
    #: Part of `input_tokens`.
    audio_input: int = 0
    #: Parts of `output_tokens`. Reasoning comes first, so a cap below it leaves no text.
    reasoning_tokens: int = 0
    audio_output: int = 0
    web_searches: int = 0
    file_searches: int = 0
    steps: Sequence[Step] = ()
    #: Whether Claude starts with a thinking block, which is bound to everything before it.
    thinks: bool = False

    #: Reported in place of the usage. The bill stays true.
    usage_override: dict | None = None
    #: Changes the response's body, in place or by returning another. A stream is cut from the changed body.
    edit: Callable | None = None
    gzip: bool = False
    #: Seconds for which whitespace is dripped before a JSON body.
    keep_alive: float = 0

    def __post_init__(self):
        self.cache_write = max(self.cache_write, self.cache_write_1h)
        if self.reasoning_tokens + self.audio_output > max(self.output_tokens, 0):
            raise ValueError("reasoning_tokens and audio_output are parts of output_tokens: raise that")

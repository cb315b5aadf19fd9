"""Prompt caching, by prefix."""

import time
from itertools import accumulate

from .prompt import fingerprints, size

SHORTEST = 1024
LIFETIMES = {"5m": 300, "1h": 3600}
#: How many pieces before a mark Anthropic looks for an earlier one.
LOOKBACK = 20


class Cache:
    """Each method takes a prompt, caches it, and returns the `Reply` fields that describe its input."""

    def __init__(self):
        self.entries = {}

    def automatic(self, model, pieces):
        """OpenAI's and Gemini's way: every long prefix is kept, and writing is free."""
        keys, sizes = prefixes(model, pieces)
        long = [end for end, tokens in enumerate(sizes) if tokens >= SHORTEST]
        read = max((sizes[end] for end in long if self.hit(keys[end])), default=0)
        for end in long:
            self.keep(keys[end], LIFETIMES["5m"])
        return {"input_tokens": sizes[-1], "cache_read": read - read % 128}

    def marked(self, model, pieces):
        """Anthropic's way: only a prefix that ends at a mark is kept."""
        keys, sizes = prefixes(model, pieces)
        marks = {
            end: piece.ttl for end, piece in enumerate(pieces, 1) if piece.ttl and sizes[end] >= SHORTEST
        }
        near = {end for mark in marks for end in range(max(mark - LOOKBACK, 0), mark + 1)}
        read = max((sizes[end] for end in near if self.hit(keys[end])), default=0)
        written = {end: ttl for end, ttl in marks.items() if sizes[end] > read}
        for end, ttl in written.items():
            self.keep(keys[end], LIFETIMES[ttl])
        for_an_hour = [end for end, ttl in written.items() if ttl == "1h"]
        return {
            "input_tokens": sizes[-1],
            "cache_read": read,
            "cache_write": sizes[max(written)] - read if written else 0,
            "cache_write_1h": sizes[max(for_an_hour)] - read if for_an_hour else 0,
        }

    def hit(self, key):
        expiry, lifetime = self.entries.get(key, (0, 0))
        if alive := expiry > time.monotonic():
            self.keep(key, lifetime)
        return alive

    def keep(self, key, lifetime):
        self.entries[key] = time.monotonic() + lifetime, lifetime


def prefixes(model, pieces):
    return fingerprints(pieces, model), list(accumulate(map(size, pieces), initial=0))

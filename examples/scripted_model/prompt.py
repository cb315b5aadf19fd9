"""A prompt as the model reads it: a list of pieces, which can be counted and fingerprinted."""

import hashlib
import json
import re
from typing import NamedTuple

#: English comes to between four and five characters a token, and other scripts to one.
TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,2}|\s+|.")
#: Real providers count an image or a file by what it shows, not by the length of its encoding.
MEDIA_TOKENS = 1000
#: The markers around each piece.
FRAME_TOKENS = 3


class Piece(NamedTuple):
    #: Who says it, or what it is. Like `text`, it is part of the prompt's identity.
    label: str
    text: str
    #: A count that replaces the text's.
    tokens: int | None = None
    #: "5m" or "1h", if the prompt is to be cached up to and including this piece.
    ttl: str | None = None


def spelled(value):
    """One spelling for a JSON value."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def media(label, value):
    return Piece(label, spelled(value), MEDIA_TOKENS)


def size(piece):
    return len(TOKEN.findall(piece.text)) + FRAME_TOKENS if piece.tokens is None else piece.tokens


def count(pieces):
    return sum(map(size, pieces))


def fingerprints(pieces, seed=""):
    """One for each prefix, from the empty one to the whole prompt."""
    digest = hashlib.sha256(seed.encode())
    found = [digest.hexdigest()]
    for piece in pieces:
        digest.update(f"{piece.label}\0{piece.text}\0".encode(errors="surrogatepass"))
        found.append(digest.hexdigest())
    return found

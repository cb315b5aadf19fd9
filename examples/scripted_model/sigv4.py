"""Checks an AWS signature, which a body that was rewritten after signing no longer matches."""

import hashlib
import hmac
import re
from urllib.parse import quote

from .rejection import Rejection

ACCESS_KEY = SECRET = "test"
ALGORITHM = "AWS4-HMAC-SHA256"
AUTHORIZATION = re.compile(
    rf"{ALGORITHM} Credential=([^/]+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


def verify(method, target, headers, data):
    """`headers` has lower-case names. A request that is not signed passes."""
    authorization = headers.get("authorization", "")
    if not authorization.startswith(ALGORITHM):
        return
    match = AUTHORIZATION.fullmatch(authorization)
    if not match or match[1] != ACCESS_KEY:
        raise Rejection(
            "The security token in the request is invalid", 403, code="UnrecognizedClientException"
        )
    _, scope, signed, signature = match.groups()
    path, _, query = target.partition("?")
    canonical = [
        method,
        quote(path, safe="/~"),
        "&".join(
            f"{name}={value}" for name, _, value in sorted(p.partition("=") for p in query.split("&") if p)
        ),
        *(f"{name}:{' '.join(headers.get(name, '').split())}" for name in signed.split(";")),
        "",
        signed,
        hashlib.sha256(data).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), "\n".join((ALGORITHM, headers.get("x-amz-date", ""), scope, digest))):
        key = hmac.digest(key, part.encode(), "sha256")
    if key.hex() != signature:
        raise Rejection("The signature does not match the request", 403, code="InvalidSignatureException")

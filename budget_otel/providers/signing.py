"""AWS signs a request's body. One that must change is signed anew by its own signer, or is not changed."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from budget_otel.providers import endpoints
from budget_otel.runs.context import bound, current
from budget_otel.values.recent import Recent

_SIGNED_HEADERS = re.compile(r"SignedHeaders=([^,\s]+)")


class Signer(NamedTuple):
    add_auth: Callable[[Any], object]
    request_type: Any
    url: str

    def headers(self, sent: Mapping[str, str], body: bytes, move: Callable[[str], str]) -> dict[str, str]:
        """The signed headers for this body, given those that are about to be sent."""
        headers = {name: sent[name] for name in signed_headers(sent) if name in sent}
        if len(headers.get("x-amz-content-sha256", "")) == 64:
            headers["x-amz-content-sha256"] = hashlib.sha256(body).hexdigest()
        request = self.request_type(method="POST", url=move(self.url), data=body, headers=headers)
        self.add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


#: By the signature that each has just made. An entry goes when its request is sent.
_signers: Recent[str, Signer] = Recent(10_000)


def note_signer(add_auth: Any, _auth: Any, args: Any, kwargs: Any) -> Any:
    """Wraps botocore's `add_auth`, which every SDK for Bedrock signs with."""
    result = add_auth(*args, **kwargs)
    request = args[0] if args else kwargs["request"]
    signature = request.headers.get("Authorization") or ""
    if bound(current()) is not None and endpoints.is_aws_model_service(signature):
        _signers.put(signature, Signer(add_auth, type(request), request.url))
    return result


def signer_of(headers: Mapping[str, str]) -> Signer | None:
    return _signers.get(headers.get("authorization", ""))


def signed_headers(headers: Mapping[str, str]) -> list[str]:
    """Empty for a request that is not signed."""
    found = _SIGNED_HEADERS.search(headers.get("authorization", ""))
    return found[1].split(";") if found else []

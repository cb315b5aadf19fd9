"""Where each library is hooked. None of them is imported here: a hook waits for its library."""

from typing import Any

from budget_otel.providers import door, over_aiohttp, over_httpx, over_urllib3, signing
from budget_otel.runs import patches


def _check_socket(protocol: Any, request: Any) -> None:
    if (uri := getattr(protocol, "uri", None)) is not None and request is not None and door.is_watching():
        headers = {name.lower(): value for name, value in request.headers.raw_items()}
        door.check_socket(f"wss://{uri.host}", uri.path, headers)


def _shake_hands(send: Any, protocol: Any, args: Any, kwargs: Any) -> Any:
    _check_socket(protocol, *args, **kwargs)
    return send(*args, **kwargs)


def _send(send: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    """A socket may have been opened before the run was."""
    _check_socket(connection.protocol, connection.request)
    return send(*args, **kwargs)


def register() -> None:
    hooks = patches.transports
    for library in ("httpx", "httpx2"):
        hooks.add(library, "Client.send", over_httpx.send)
        hooks.add(library, "AsyncClient.send", over_httpx.send_async)
    hooks.add("aiohttp.client", "ClientSession._request", over_aiohttp.request)
    hooks.add("botocore.httpsession", "URLLib3Session.send", over_urllib3.send_botocore)
    hooks.add("requests.adapters", "HTTPAdapter.send", over_urllib3.send_requests)
    hooks.add("websockets.client", "ClientProtocol.send_request", _shake_hands)
    for style in ("asyncio", "sync"):
        hooks.add(f"websockets.{style}.connection", "Connection.send", _send)
    patches.signing.add("botocore.auth", "SigV4Auth.add_auth", signing.note_signer)
    patches.signing.add("botocore.crt.auth", "CrtSigV4Auth.add_auth", signing.note_signer)

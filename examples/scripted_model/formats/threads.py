"""Anthropic's threads: the server holds the conversation, and fixes its settings."""

from dataclasses import dataclass

from ..rejection import Rejection

#: A continue leaves these out, and gets the thread's.
KEPT = ("system", "tools")
#: A continue must repeat these.
REPEATED = ("model", "tool_choice", "thinking", "context_management", "output_config", "cache_control")


@dataclass
class Thread:
    """A conversation up to and including one reply."""

    body: dict
    settings: dict
    continued: bool = False


def settings_of(body, betas):
    container = body.get("container")
    return {name: body.get(name) for name in REPEATED} | {
        "mcp_servers": [server | {"authorization_token": None} for server in body.get("mcp_servers") or ()],
        "skills": container.get("skills") if isinstance(container, dict) else None,
        "fallbacks": "fallbacks" in body,
        "betas": betas,
    }


def find(threads, body, betas):
    """The thread that a request continues, or None."""
    if (body.get("thread") or {}).get("type") != "continue":
        return None
    id = body["thread"]["previous_message_id"]
    if (thread := threads.get(id)) is None:
        raise Rejection(f"No thread was found for {id}", 404, code="thread_not_found")
    changed = [name for name, value in settings_of(body, betas).items() if value != thread.settings[name]]
    changed += [name for name in KEPT if name in body and body[name] != thread.body.get(name)]
    if changed:
        raise Rejection(
            f"A thread cannot change its {', '.join(changed)}", code="thread_fingerprint_mismatch"
        )
    if thread.continued:
        raise Rejection(f"The thread was already continued from {id}", code="thread_already_continued")
    return thread


def joined(thread, body):
    """The request as it would be with no thread."""
    kept = {name: thread.body[name] for name in KEPT if name in thread.body}
    return body | kept | {"messages": thread.body["messages"] + body["messages"]}

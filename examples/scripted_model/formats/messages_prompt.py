"""What Claude reads in a Messages request, however the client spells it."""

from ..prompt import Piece, media, spelled

#: The instructions that Anthropic adds to a request with tools.
TOOL_PREAMBLE = Piece("tools", "", 346)
THINKING = "thinking"


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def preamble(body):
    """The tools and the system prompt."""
    pieces = [TOOL_PREAMBLE] if body.get("tools") else []
    for tool in body.get("tools") or ():
        pieces += marked([Piece("tool", spelled(plain(tool)))], tool)
    return pieces + pieces_of("system", body.get("system") or None)


def conversation(body):
    return [piece for message in body["messages"] for piece in pieces_of(message["role"], message["content"])]


def pieces_of(role, content):
    return [piece for block in blocks_of(content) for piece in marked(block_pieces(role, block), block)]


def block_pieces(role, block):
    match block["type"]:
        case "text":
            return [Piece(role, block["text"])]
        case "thinking":
            return [Piece(f"{THINKING} {block['signature']}", block["thinking"])]
        case "tool_use":
            return [Piece(f"call {block['id']}", block["name"] + spelled(block["input"]))]
        case "tool_result":
            head = Piece(f"{'error' if block.get('is_error') else 'result'} {block['tool_use_id']}", "")
            return [head, *pieces_of("result", block.get("content") or None)]
        case "image" | "document" if block["source"]["type"] not in ("text", "content"):
            return [media(role, block["source"])]
    return [Piece(role, spelled(plain(block)))]


def plain(block):
    return {name: value for name, value in block.items() if name != "cache_control" and value is not None}


def marked(pieces, holder):
    """The pieces, with the holder's `cache_control` on the last."""
    if pieces and (control := holder.get("cache_control")):
        return [*pieces[:-1], pieces[-1]._replace(ttl=control.get("ttl") or "5m")]
    return pieces

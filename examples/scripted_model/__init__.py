"""A strict model provider on loopback that follows a script.

It speaks the formats of Anthropic, OpenAI, Gemini and Bedrock, streamed or not. It rejects what they reject,
and keeps a bill from a price table of its own. `Reply` says what to answer, and `Provider` lists what
is recorded.
"""

from .provider import Provider, wire_bytes
from .rejection import Rejection
from .reply import ANSWER, Reply, Step
from .server import ScriptedModel

__all__ = ["ANSWER", "Provider", "Rejection", "Reply", "ScriptedModel", "Step", "wire_bytes"]

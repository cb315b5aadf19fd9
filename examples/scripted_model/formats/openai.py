"""What OpenAI's formats share."""

from ..habits import HABITS
from ..prompt import Piece, media, spelled
from ..rejection import Rejection
from .base import Format

MEDIA = ("image_url", "input_image", "input_audio", "file", "input_file")


class OpenAIFormat(Format):
    service_tier = "default"

    def check(self):
        self.require("model")
        self.model = self.provider.deployments.get(self.model, self.model)
        self.habit = HABITS[self.provider.habit]
        for name in self.habit.rejects:
            if name in self.body:
                raise Rejection(f"{name}: extra inputs are not permitted", 422, param=name)
        if self.habit.ignores:
            self.body = {name: value for name, value in self.body.items() if name not in self.habit.ignores}
        if self.body.get("stream_options") is not None and not self.streams:
            raise Rejection("stream_options is only allowed when stream is true", param="stream_options")
        self.surcharge = self.habit.markup or 1

    def set_tier(self):
        asked = self.body.get("service_tier")
        self.service_tier = self.provider.default_tier if asked in (None, "auto") else asked
        self.tier = {"priority": "priority", "fast": "priority", "flex": "flex"}.get(self.service_tier)

    def reported_cost(self):
        return {"cost": float(self.cost)} if self.habit.markup else {}

    def check_forced_tool(self):
        choice = self.body.get("tool_choice")
        if isinstance(choice, dict) and (name := name_of(choice)) and name not in self.tool_names():
            raise Rejection(f"tool_choice names {name}, which is not among the tools", param="tool_choice")

    def tool_names(self):
        return {name_of(tool) for tool in self.body.get("tools") or ()}

    def allowed(self, calls):
        choice, names = self.body.get("tool_choice"), self.tool_names()
        if choice == "none":
            return []
        if isinstance(choice, dict):
            chosen = choice.get("allowed_tools", choice).get("tools", [choice])
            names &= {name_of(tool) for tool in chosen}
        calls = [call for call in calls if call[0] in names]
        return calls[:1] if self.body.get("parallel_tool_calls") is False else calls

    def tool_pieces(self):
        return [Piece("tool", spelled(tool)) for tool in self.body.get("tools") or ()]


def name_of(tool):
    """Chat nests a tool's name under its type; Responses does not."""
    return (tool.get("function") or tool.get("custom") or tool).get("name")


def content_pieces(role, content):
    if isinstance(content, str):
        return [Piece(role, content)]
    return [
        media(role, part) if part.get("type") in MEDIA else Piece(role, spelled(part.get("text", part)))
        for part in content or ()
    ]


def inputs_of(value):
    """The pieces of a prompt or an input that is one text, one list of token ids, or a list of either."""
    values = [value] if isinstance(value, str) or isinstance(value[0], int) else value
    return [Piece("input", spelled(each), None if isinstance(each, str) else len(each)) for each in values]

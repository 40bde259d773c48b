"""The keys `engine` and `model`, and those of `tools` that are the engine's own."""

from typing import Literal

from msgspec import Struct

from sandboxd.workflows.basics import Json, Warn

TOOLS = ("bash", "edit", "web-fetch", "web-search", "playwright")
SCHEMAS: Json = {key: {} for key in ("engine", "model", *TOOLS)}


class Engine(Struct, frozen=True, kw_only=True):
    id: Literal["copilot", "claude", "codex", "gemini"] = "copilot"
    provider: str = "copilot"  # for `llm`
    model: str | None = None
    max_turns: int | str | None = None
    secrets: dict[str, str] = {}  # each variable that the engine's and the detector's proxies need, with its expression
    permissions: dict[str, str] = {}  # that those variables need, such as copilot-requests


def read(frontmatter: Json, warn: Warn) -> Engine:
    """Raises Invalid, with a location from the top of the frontmatter."""
    raise NotImplementedError

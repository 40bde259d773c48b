"""The JSON Schemas of the keys that `settings.py` reads, for editors."""

from typing import get_args

from sandboxd.workflows.agent.settings import BROWSER_HOSTS, BROWSERS, IGNORED, EngineId
from sandboxd.workflows.basics import Json

_TEXT, _SWITCH = {"type": "string"}, {"type": ["boolean", "null"]}
_TEXTS, _ID = {"type": "array", "items": _TEXT}, {"enum": [*get_args(EngineId)]}
_ENGINE_KEYS = {
    "id": _ID,
    "version": {"type": ["string", "number"]},
    **dict.fromkeys(("model", "agent", "command", "api-target", "permission-mode"), _TEXT),
    **{key: {"type": ["integer", "string"]} for key in ("max-turns", "max-continuations")},
    "args": _TEXTS,
    "env": {"type": "object"},
    "bare": {"type": "boolean"},
    **{key: {"description": f"Ignored: {why}."} for key, why in IGNORED.items()},
}
_PLAYWRIGHT_KEYS = {"version": _TEXT, "mode": {"const": "cli"}, "browsers": {"items": {"enum": [*BROWSERS]}}}
_PLAYWRIGHT_KEYS |= {key: {"type": ["array", "string", "null"], "items": {"type": "string"}} for key in BROWSER_HOSTS}
ENGINE_SCHEMAS: Json = {
    "engine": {
        "description": "The agent's program. Default: copilot.",
        "anyOf": [_ID, {"type": "object", "properties": _ENGINE_KEYS, "additionalProperties": False}],
    },
    "model": {"description": "A model's name, or an alias such as small, large or sonnet.", **_TEXT},
    "bash": {"description": "The shell commands that the agent may run. Default: all.", "anyOf": [_SWITCH, _TEXTS]},
    "edit": {"description": "The engine's tools for writing files. Default: on.", "anyOf": [_SWITCH, {"const": {}}]},
    "web-fetch": {"description": "Read pages that `network` allows.", "anyOf": [_SWITCH, {"const": {}}]},
    "web-search": {"description": "The provider's search. Not with copilot.", "anyOf": [_SWITCH, {"const": {}}]},
    "playwright": {
        "description": "A browser in the jail, driven by playwright-cli.",
        "anyOf": [_SWITCH, {"type": "object", "properties": _PLAYWRIGHT_KEYS, "additionalProperties": False}],
    },
}

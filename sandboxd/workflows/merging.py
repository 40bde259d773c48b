"""One frontmatter from a workflow's and its imports'."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from sandboxd.outputs.types import SYSTEM, TYPES
from sandboxd.policy.model import Location
from sandboxd.workflows import permissions
from sandboxd.workflows.basics import Json, listed
from sandboxd.workflows.source import Source

WarnIn = Callable[[Source, Location, str], None]

_BEFORE = ("pre-steps", "steps", "pre-agent-steps", "cache")
_AFTER = ("post-steps", "excluded-env")
_DEEP = ("tools", "network", "runtimes", "jobs", "sandbox", "features", "models")
_BY_NAME = ("env", "services", "mcp-scripts")
_FIRST = "engine model enclaves max-turns max-ai-credits max-daily-ai-credits user-rate-limit github-app".split()
_ABOUT_ITSELF = ("name", "description", "imports")
_OF_ON = ("skip-if-match", "skip-if-no-match", "skip-roles", "skip-bots", "bots", "github-token", "github-app")
_ONCE = {kind.key for kind in TYPES.values() if kind.name not in SYSTEM}


def is_workflow(keys: Json) -> bool:
    on = keys.get("on")
    return "on" in keys and not (isinstance(on, dict) and on and on.keys() <= set(_OF_ON))


def merge(main: Source, by_precedence: list[Source], by_dependency: list[Source], warn: WarnIn) -> Json:
    merged = deepcopy(main.keys)
    owners: dict[Location, Source] = {}

    def add_entries(source: Source, at: Location, entries: Json, into: Json, own: Json) -> None:
        for name, entry in entries.items():
            if name in own:
                continue
            if name in into and into[name] != entry:
                other = owners[(*at, name)].shown
                raise source.refusal((*at, name), f"{other} has it too; keep one, or set it in the workflow itself")
            into[name], owners[(*at, name)] = deepcopy(entry), source

    for source in by_precedence:
        for key, value in source.keys.items():
            if key in (*_BEFORE, *_AFTER, *_ABOUT_ITSELF) or (value is None and key != "safe-outputs"):
                continue
            if key in _DEEP:
                merged[key] = _deep(merged.get(key), value, (key,))
            elif key in _BY_NAME:
                merged[key] = merged.get(key) or {}
                add_entries(source, (key,), value, merged[key], main.keys.get(key) or {})
            elif key == "mcp-servers":
                fresh = {name: each for name, each in value.items() if owners.setdefault((key, name), source) is source}
                merged[key] = (merged.get(key) or {}) | deepcopy(fresh)
            elif key == "safe-outputs":
                own, into = main.keys.get(key) or {}, merged.get(key) or {}
                merged[key] = into
                for name, each in (value or {}).items():
                    if name in _ONCE:
                        add_entries(source, (key,), {name: each}, into, own)
                    elif name == "jobs" and isinstance(each, dict) and isinstance(into.setdefault(name, {}), dict):
                        add_entries(source, (key, name), each, into[name], own.get(name) or {})
                    else:
                        into[name] = _deep(into.get(name), each, (key, name))
            elif key == "permissions":
                permissions.check_import(source, main)
            elif key == "checkout":
                if merged.get(key) is not False and value is not False:
                    merged[key] = [*listed(merged.get(key)), *deepcopy(listed(value))]
            elif key == "on":
                _add_to_on(source, merged, warn)
            elif key in _FIRST and (key != "engine" or isinstance(value, str) or "id" in value):
                merged.setdefault(key, deepcopy(value))
            else:
                warn(source, (key,), "only the workflow itself can set this, so it is ignored")
    for key in (*_BEFORE, *_AFTER):
        if imported := [deepcopy(item) for source in by_dependency for item in listed(source.keys.get(key))]:
            merged[key] = imported + listed(merged.get(key)) if key in _BEFORE else listed(merged.get(key)) + imported
    return merged


def _add_to_on(source: Source, merged: Json, warn: WarnIn) -> None:
    if is_workflow(source.keys):
        return warn(source, ("on",), "an import's triggers are ignored")
    if not isinstance(merged["on"], dict):
        raise source.refusal(("on",), "these can be added only to a mapping; write the workflow's `on` as one")
    merged["on"] = _deep(merged["on"], source.keys["on"], ("on",))
    return None


def _deep(first: Any, second: Any, at: Location) -> Any:
    """Mappings and lists are joined. Otherwise the first wins, unless it only says that the key is on."""
    if at == ("network",):
        first, second = ({"allowed": [each]} if each == "defaults" else each for each in (first, second))
        first = {"allowed": ["defaults"]} if first is None else first
    if isinstance(first, dict) and isinstance(second, dict):
        if at[0] == "jobs" and len(at) == 2 and "runs-on" in first:
            return first
        return first | {key: _deep(first.get(key), each, (*at, key)) for key, each in second.items()}
    if isinstance(first, list) and isinstance(second, list):
        return first + [deepcopy(each) for each in second if each not in first]
    return deepcopy(second) if first is None or (first is True and isinstance(second, dict)) else first

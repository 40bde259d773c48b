"""The sections of a policy file that describe tools, turned from the frontmatter's spellings into the model's."""

import itertools
import re
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any, get_args

from proxy.mcp.policy import Language
from sandboxd.policy.locations import FLOWS, Invalid, Location
from sandboxd.policy.model import convert_at
from sandboxd.policy.scalars import as_written, scalar
from sandboxd.policy.templates import literal_secrets, named_words
from sandboxd.policy.tool_model import Input, McpScript, McpServer, check_script_name, check_server_name

MAX_DEPTH, MAX_VALUES = 12, 100_000  # which also stop aliases from multiplying
_LISTS = ("allowed", "args", "entrypointArgs", "mounts", "credentials")
_TEXTS = ("env", "headers", "args", "entrypointArgs")
_ENTRIES: dict[str, tuple[type, Callable[[str], None]]] = {
    "mcp-servers": (McpServer, check_server_name),
    "mcp-scripts": (McpScript, check_script_name),
}


def respell(sections: dict[str, Any]) -> dict[str, Any]:
    counter = itertools.count()
    settings = {key: _plain(node, (key,), counter) for key, node in sections.items() if node is not None}
    if "safe-outputs" in sections:
        settings.setdefault("safe-outputs", {})
    if isinstance(tools := settings.get("tools"), dict) and "github" in tools:
        if isinstance(tools["github"], bool | None):
            tools["github"] = None if tools["github"] is False else {}
        elif isinstance(tools["github"], dict) and FLOWS in tools["github"]:
            if FLOWS in settings:
                raise Invalid(("tools", "github", FLOWS), "give it here or at the top, not both")
            settings[FLOWS] = tools["github"].pop(FLOWS)
    if isinstance(lifted := settings.get(FLOWS), str) and lifted != "allow":
        settings[FLOWS] = [lifted]
    if "enclaves" in settings:
        entries = settings["enclaves"]
        settings["enclaves"] = [*map(_respell_enclave, entries if isinstance(entries, list) else [entries])]
    for key, (model, check_name) in _ENTRIES.items():
        for name, entry in _items(settings.get(key)):
            try:
                check_name(name)
            except ValueError as error:
                raise Invalid((key, name), str(error)) from None
            if isinstance(entry, dict):
                _respell_entry(entry, (key, name))
            convert_at((key, name), entry, model)
    return settings


def _respell_entry(entry: dict[str, Any], at: Location) -> None:
    for key, value in _items(entry):
        if key in _LISTS and not isinstance(value, list):
            entry[key] = [] if value is None else [value]
        elif value is None:
            del entry[key]
    for key, value in _items(entry.get("network")):
        if not isinstance(value, list) and key != "upstream-proxy":
            entry["network"][key] = [] if value is None else [value]
    for name, each in _items(entry.get("inputs")):
        entry["inputs"][name] = each = {} if each is None else each
        convert_at((*at, "inputs", name), each, Input)


def _respell_enclave(node: Any) -> Any:
    """AWF's keys are in camel case."""
    if not isinstance(node, dict):
        return [*map(_respell_enclave, node)] if isinstance(node, list) else node
    keys = {re.sub("(?<=[a-z])[A-Z]", lambda found: f"-{found[0].lower()}", key): key for key in node}
    if len(keys) < len(node):
        raise Invalid(("enclaves",), "a key is given in two spellings; keep one")
    return {
        key: {} if key in ("script", "agent") and node[given] is None else _respell_enclave(node[given])
        for key, given in keys.items()
    }


def _items(node: object) -> list[tuple[str, Any]]:
    return [*node.items()] if isinstance(node, dict) else []


def _plain(node: Any, location: Location, counter: Iterator[int]) -> Any:
    if len(location) > MAX_DEPTH or next(counter) > MAX_VALUES:
        raise Invalid(location[:2], f"the tools may have {MAX_VALUES:,} values, nested {MAX_DEPTH} deep")
    if isinstance(node, dict):
        return {str(key): _plain(value, (*location, str(key)), counter) for key, value in node.items()}
    if isinstance(node, list):
        return [_plain(item, (*location, index), counter) for index, item in enumerate(node)]
    is_text = len(location) == 4 and location[0] in _ENTRIES and location[2] in _TEXTS and node is not None
    if is_text or location[2:] == ("version",) or isinstance(node, date | bytes | set):
        return as_written(node, location)
    return scalar(node, location)


def spells_out_a_secret(settings: dict[str, Any]) -> bool:
    """Then no jail may read the file."""
    texts = [("github-token", ((settings.get("tools") or {}).get("github") or {}).get("github-token"))]
    outputs = settings.get("safe-outputs")
    texts += (
        ("github-token", e.get("github-token"))
        for e in (outputs, *dict(_items(outputs)).values())
        if isinstance(e, dict)
    )
    for entry in (entry for key in _ENTRIES for _, entry in _items(settings.get(key))):
        texts += (*_items(entry.get("env")), *_items(entry.get("headers")), ("url", entry.get("url")))
        texts += (("script", entry.get(language)) for language in get_args(Language))
        texts += named_words([*entry.get("args", ()), *entry.get("entrypointArgs", ())])
    return any(literal_secrets(name, str(text)) for name, text in texts if text)

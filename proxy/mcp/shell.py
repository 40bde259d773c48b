"""`cli-proxy`: a server as the shell command `SERVER TOOL --name value`. The jail sends only the words."""

import difflib
from contextlib import suppress
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError

from proxy.mcp.guard import Json
from proxy.mcp.hosting import Failure
from proxy.mcp.ledger import explain
from proxy.mcp.offer import Offer
from proxy.mcp.results import text_of

DONE, MISUSED, FAILED = 200, 400, 502
_HELP = (["--help"], ["-h"])


class _Misuse(Exception):
    pass


async def run(offer: Offer, request: bytes) -> tuple[int, str]:
    """The request is the number of words, each word, and then standard input, with NULs between."""
    try:
        count, _, rest = request.decode().partition("\0")
        *words, stdin = rest.split("\0", int(count))
        tools = await offer.tools()
        if not words or words in _HELP:
            return DONE, _overview(offer.name, tools)
        if (
            not any(map(offer.allows, (words[0], words[0].replace("-", "_"))))
            and words[0].replace("_", "-") not in tools
        ):
            return FAILED, text_of(await offer.call({"name": words[0], "arguments": {"words": words[1:]}}))
        tool = _choose(words[0], tools, "tool")
        if words[1:] in _HELP:
            return DONE, _manual(offer.name, tools[tool])
        given = _document(stdin) if words[1:] in (["."], ["-"]) else _arguments(words[1:], _properties(tools[tool]))
        result = await offer.call({"name": tool, "arguments": given}, may_go_to_a_file=False)
        return FAILED if result.get("isError") is True else DONE, text_of(result)
    except (_Misuse, ValueError) as error:
        problem = error if isinstance(error, _Misuse) else "the arguments must be UTF-8 text"
        return MISUSED, f"{offer.name}: {problem}; see `{offer.name} [TOOL] --help`"
    except (MCPError, Failure, TimeoutError) as error:
        return FAILED, f"{offer.name}: {error if isinstance(error, MCPError) else explain(error)}"


def _choose(word: str, names: dict[str, Any], what: str) -> str:
    """A hyphen may stand for an underscore, and the other way round."""
    alike = [name for name in names if name.replace("-", "_") == word.replace("-", "_")]
    if word in names or alike:
        return word if word in names else alike[0]
    nearest = difflib.get_close_matches(word[:100], names, 1, cutoff=0)
    raise _Misuse(f"there is no {what} {word[:100]!r}" + "".join(f"; the nearest is {name}" for name in nearest))


def _properties(tool: Json) -> dict[str, Json]:
    whole = tool.get("inputSchema", {})

    def resolved(schema: object) -> Json:
        if not isinstance(schema, dict):
            return {}
        found: Json = whole.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"), {}) | schema
        return found

    return {name: resolved(schema) for name, schema in (whole.get("properties") or {}).items()}


def _types(schema: Json) -> list[str]:
    kind = schema.get("type", [])
    choices = (each for key in ("anyOf", "oneOf") for each in schema.get(key, ()) if isinstance(each, dict))
    return [*([kind] if isinstance(kind, str) else kind), *(name for each in choices for name in _types(each))]


def _document(text: str) -> Json:
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff"), type=Json)
    except (ValueError, RecursionError):
        raise _Misuse("standard input must be one JSON object") from None


def _arguments(words: list[str], properties: dict[str, Json]) -> Json:
    arguments: Json = {}
    while words:
        if not (word := words.pop(0)).startswith("--"):
            raise _Misuse(f"expected --name before {word[:100]!r}")
        option, equals, text = word[2:].partition("=")
        schema = properties[name := _choose(option, properties, "option")]
        if not equals and "boolean" in _types(schema) and (not words or words[0].startswith("--")):
            text = "true"
        elif not equals and not words:
            raise _Misuse(f"--{option} needs a value")
        elif not equals:
            text = words.pop(0)
        value = _value(text, schema)
        if "array" in _types(schema) and "string" not in _types(schema):  # as JSON, or one item at a time
            items = schema["items"] if isinstance(schema.get("items"), dict) else {}
            value = [*arguments.get(name, ()), *(value if isinstance(value, list) else [_value(text, items)])]
        arguments[name] = value
    return arguments


def _value(text: str, schema: Json) -> Any:
    if "string" not in _types(schema):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(text)
    return text


def _overview(server: str, tools: dict[str, Json]) -> str:
    width = max(map(len, tools), default=0)
    rows = [f"  {name:{width}}  {_first_line(tool)}" for name, tool in tools.items()]
    usage = [f"usage: {server} TOOL [--name value]...", f"       {server} TOOL . < arguments.json", "", "tools:"]
    return "\n".join([*usage, *rows])


def _manual(server: str, tool: Json) -> str:
    lines = [f"usage: {server} {tool['name']} [--name value]...", "", tool.get("description") or "", ""]
    for name, schema in _properties(tool).items():
        kinds = "|".join(map(str, schema.get("enum") or _types(schema))) or "value"
        need = "  (required)" * (name in tool["inputSchema"].get("required", ()))
        lines.append(f"  --{name} {kinds}{need}  {_first_line(schema)}".rstrip())
    return "\n".join(lines)


def _first_line(described: Json) -> str:
    return str(described.get("description") or "").strip().partition("\n")[0]

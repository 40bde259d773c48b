"""Policy files: YAML 1.2, with errors that give the line."""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from sandboxd.errors import Refusal, explain
from sandboxd.policy.model import Invalid, Location, Policy, convert

MAX_FILE_BYTES = 4 << 20
_LISTS = ("llm", "mount", "hide", "env", "allowed", "blocked", "allow-addresses", "dns-servers")
_MAX_DEPTH = 4  # the model's own depth, which also stops aliases from multiplying


def read_policy(path: str) -> dict[str, Any]:
    """The keys that the file sets, checked, as plain data for flags to add to."""
    document = _load(path)
    try:
        settings = _respell(document)
        convert(settings, Policy)
    except Invalid as error:
        raise Refusal(f"{path}:{_line_of(document, error.location)}: {error}") from None
    return settings


def _load(path: str) -> CommentedMap:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise Refusal(f"{path}: a policy may have at most {MAX_FILE_BYTES >> 20} MiB")
        document = YAML().load(content)
    except OSError as error:
        raise Refusal(f"cannot read the policy {explain(error)}") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = '; quote a rule that starts with *, as in "*.example.com"' if "alias" in str(error) else ""
        problem = re.sub(r" with value .*", "", str(error.problem), flags=re.DOTALL)
        raise Refusal(f"{path}:{mark.line + 1 if mark else 1}: this is not valid YAML: {problem}{hint}") from None
    except YAMLError as error:
        raise Refusal(f"{path}: {str(error).splitlines()[0]}; save it as UTF-8 text") from None
    except (RecursionError, ValueError, TypeError, LookupError, AssertionError):
        raise Refusal(f"{path}: this YAML nests too deeply, or holds a value that cannot be read") from None
    if document is None:
        return CommentedMap()
    if not isinstance(document, CommentedMap):
        raise Refusal(f"{path}:1: a policy is a mapping of keys, such as `network:`")
    return document


def _respell(document: CommentedMap) -> dict[str, Any]:
    """Turn the workflow frontmatter's spellings into the model's."""
    settings: dict[str, Any] = _plain(document, ())
    if isinstance(variables := document.get("env"), dict):
        settings["env"] = [_variable(str(name), value) for name, value in variables.items()]
    if "timeout-minutes" in settings:
        minutes = settings.pop("timeout-minutes")
        if "timeout" in settings or type(minutes) not in (int, float) or minutes <= 0:
            raise Invalid(("timeout-minutes",), "expected a positive number, and no timeout beside it")
        settings["timeout"] = f"{minutes}m"
    return settings


def _variable(name: str, value: object) -> str:
    if value is None:
        return name
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    # YAML has already turned 3.10 into 3.1, and 007 into 7.
    if isinstance(value, str) or type(value) is int or (isinstance(value, int) and value == 0):
        return f"{name}={value}"
    raise Invalid(("env", name), "put the value in quotes, to keep it as written")


def _plain(node: Any, location: Location) -> Any:
    if isinstance(node, dict | list) and len(location) >= _MAX_DEPTH - 1:
        raise Invalid(location, "expected a single value")
    if isinstance(node, dict):
        settings = {str(key): _plain(value, (*location, str(key))) for key, value in node.items()}
        for key, value in settings.items():
            if key in _LISTS and not isinstance(value, list | dict):
                settings[key] = [] if value is None else [value]
            elif key == "network" and value is None:
                settings[key] = {}
        return settings
    if isinstance(node, list):
        if any(isinstance(item, list) for item in node):
            raise Invalid(location, "expected a list of single values")
        return [_plain(item, (*location, index)) for index, item in enumerate(node)]
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)


def _line_of(node: Any, location: Location) -> int:
    line = 0
    for key in location:
        if isinstance(node, CommentedMap) and isinstance(key, int):
            key = list(node)[key]
        if isinstance(node, CommentedMap) and key in (node.lc.data or ()):
            line, node = node.lc.key(key)[0], node[key]
        elif isinstance(node, CommentedSeq) and isinstance(key, int):
            line, node = node.lc.item(key)[0], node[key]
    return line + 1

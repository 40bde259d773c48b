"""Files of settings: YAML 1.2, with errors that give the line."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from sandboxd.errors import Refusal
from sandboxd.files import read_whole
from sandboxd.policy.locations import TOOL_KEYS, Invalid, Location
from sandboxd.policy.long_lists import LongLists
from sandboxd.policy.scalars import as_written, scalar

T = TypeVar("T")

MAX_FILE_BYTES = 4 << 20
_MAX_NESTING = 50  # the parser's work on each token grows with its depth
_LISTS = """
    llm mount hide env allowed blocked allow-addresses allow-host-ports dns-servers no-proxy allow-provider-tools
    allow-urls devices
""".split()
_MAX_DEPTH = 3  # the policy's own, which also stops aliases from multiplying


def read_policy(path: str, checks: bool = True) -> dict[str, Any]:
    """The keys that the file sets, as plain data for flags to add to. Checking them loads the model, which is slow."""

    def check(settings: dict[str, Any]) -> None:
        if checks or not settings.keys().isdisjoint(TOOL_KEYS):  # for those it is loaded already
            from sandboxd.policy.model import Policy, convert

            convert(settings, Policy)

    content = _content(path)
    if (lists := LongLists(content)).runs:
        with suppress(Refusal):  # a mistake is located in the text as it was written
            settings = respell(parse_yaml(path, lists.text))
            check(settings)
            for key in {"allowed", "blocked"}.intersection(network := settings.get("network", {})):
                network[key] = lists.put_back(network[key]) if isinstance(network[key], list) else network[key]
            if not lists.runs:
                return settings
    return _read(path, parse_yaml(path, content), respell, check)[0]


def line_in(path: str, location: Location) -> int:
    return _line_of(parse_yaml(path, _content(path)), location)


def read_settings(
    path: str, build: Callable[[dict[str, Any]], T]
) -> tuple[dict[str, Any], T, Callable[[Location], int]]:
    """The operator's: as plain data, as built, and each key's line, which a refusal by `build` gives too."""

    def respell_all(document: CommentedMap) -> dict[str, Any]:
        settings: dict[str, Any] = {key: value for key, value in document.items() if value is not None}
        policies = {key: settings.pop(key) for key in ("defaults", "ceiling") if isinstance(settings.get(key), dict)}
        settings = dict(_plain(settings, (), _MAX_DEPTH + 1))
        for key, policy in policies.items():
            try:
                settings[key] = respell(policy, may_hold_a_password=True)
            except Invalid as error:
                raise Invalid((key, *error.location), error.problem) from None
        if isinstance(workspace := policies.get("ceiling", {}).get("workspace"), str):
            settings["ceiling"]["workspace"] = [str(workspace)]
        return settings

    document = parse_yaml(path, _content(path))
    return *_read(path, document, respell_all, build), lambda location: _line_of(document, location)


def _read(
    path: str,
    document: CommentedMap,
    respell: Callable[[CommentedMap], dict[str, Any]],
    build: Callable[[dict[str, Any]], T],
) -> tuple[dict[str, Any], T]:
    try:
        settings = respell(document)
        return settings, build(settings)
    except Invalid as error:
        raise Refusal(f"{path}:{_line_of(document, error.location)}: {error}") from None


def _content(path: str) -> bytes:
    return read_whole(path, MAX_FILE_BYTES, f"{path}: this file may have at most {MAX_FILE_BYTES >> 20} MiB")


def yaml_parser(kind: str) -> YAML:
    parser = YAML(typ=kind, pure=True)
    parser.max_depth = _MAX_NESTING
    return parser


def parse_yaml(path: str, content: bytes) -> CommentedMap:
    try:
        document = yaml_parser("rt").load(content)
    except MarkedYAMLError as error:
        raise Refusal(f"{path}:{yaml_problem(error)}") from None
    except YAMLError as error:
        raise Refusal(f"{path}: {str(error).splitlines()[0]}; save it as UTF-8 text") from None
    except (RecursionError, ValueError, TypeError, LookupError, AssertionError):
        raise Refusal(f"{path}: this YAML nests too deeply, or holds a value that cannot be read") from None
    if document is None:
        return CommentedMap()
    if not isinstance(document, CommentedMap):
        raise Refusal(f"{path}:1: expected a mapping of keys, each followed by a colon")
    return document


def yaml_problem(error: MarkedYAMLError) -> str:
    """LINE: cause"""
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    if isinstance(error, MaxDepthExceededError):
        return f"{line}: this YAML nests too deeply: at most {_MAX_NESTING} levels are read"
    hint = '; quote a rule that starts with *, as in "*.example.com"' if "alias" in str(error) else ""
    problem = re.sub(r" with value .*", "", str(error.problem), flags=re.DOTALL)
    return f"{line}: this is not valid YAML: {problem}{hint}"


def respell(document: dict[str, Any], may_hold_a_password: bool = False) -> dict[str, Any]:
    """Turn the workflow frontmatter's spellings into the model's."""
    sections = {key: document[key] for key in TOOL_KEYS if key in document}
    settings = _respell_run({key: value for key, value in document.items() if key not in sections}, may_hold_a_password)
    if sections:
        from sandboxd.policy import tool_file

        settings |= tool_file.respell(sections)
    return settings


def _respell_run(document: dict[str, Any], may_hold_a_password: bool) -> dict[str, Any]:
    models = document.get("models")
    if isinstance(models, dict) and isinstance(aliases := models.get("aliases"), dict):
        models["aliases"] = [f"{name}={_targets(targets)}" for name, targets in aliases.items()]
    settings: dict[str, Any] = _plain(document, (), _MAX_DEPTH)
    if isinstance(variables := document.get("env"), dict):
        settings["env"] = [_variable(str(name), value) for name, value in variables.items()]
    network = settings.get("network")
    if isinstance(network, dict) and "@" in str(network.get("upstream-proxy")) and not may_hold_a_password:
        raise Invalid(("network", "upstream-proxy"), "an agent may read this file; put the password in HTTPS_PROXY")
    if isinstance(settings.get("credentials"), dict):
        settings["credentials"] = [settings["credentials"]]
    if "timeout-minutes" in settings:
        minutes = settings.pop("timeout-minutes")
        if "timeout" in settings:
            raise Invalid(("timeout-minutes",), "give this or timeout, not both")
        if not re.fullmatch(r"(?!0+\Z)[0-9]+(\.[0-9]+)?", str(minutes).strip()):
            raise Invalid(("timeout-minutes",), "expected a positive number")
        settings["timeout"] = f"{str(minutes).strip()}m"
    return settings


def _targets(value: object) -> str:
    return ",".join(item if isinstance(item, str) else "?" for item in (value if isinstance(value, list) else [value]))


def _variable(name: str, value: object) -> str:
    return name if value is None else f"{name}={as_written(value, ('env', name))}"


def _plain(node: Any, location: Location, depth: int) -> Any:
    if isinstance(node, dict | list) and len(location) >= depth:
        raise Invalid(location, "expected a single value")
    if isinstance(node, dict):
        settings = {str(key): _plain(value, (*location, str(key)), depth) for key, value in node.items()}
        for key, value in settings.items():
            if (key in _LISTS or location == ("ecosystems",)) and not isinstance(value, list | dict):
                settings[key] = [] if value is None else [value]
            elif key in ("network", "models") and value is None:
                settings[key] = {}
        return settings
    if isinstance(node, list):
        if any(isinstance(item, list) for item in node):
            raise Invalid(location, "expected a list of single values")
        return [_plain(item, (*location, index), depth) for index, item in enumerate(node)]
    return scalar(node, location)


def _is_spelling(written: str, key: str) -> bool:
    return written in (key, f"{key}-minutes", re.sub("-([a-z])", lambda found: found[1].upper(), key))


def _line_of(node: Any, location: Location) -> int:
    line = 0
    for key in location:
        if isinstance(node, CommentedMap) and isinstance(key, int) and key < len(node):
            key = list(node)[key]
        if isinstance(node, CommentedMap):  # as it was written: a uid is a number, and a timeout may be in minutes
            key = next((each for each in node if _is_spelling(str(each), str(key))), key)
        if isinstance(node, CommentedMap) and key in (node.lc.data or ()):
            line, node = node.lc.key(key)[0], node[key]
        elif isinstance(node, CommentedSeq) and isinstance(key, int):
            line, node = node.lc.item(key)[0], node[key]
    return line + 1

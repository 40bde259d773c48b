"""Each package manager's settings file, cut down to where packages come from. No I/O.

Only listed keys are kept, so a credential under a key that nobody thought of is left behind. Keys keep their
spelling: whether letter case matters stays the tool's decision. Nothing is imported late, because the caller,
as whom this runs, may be unable to read sandboxd's own files.
"""

import configparser
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree import ElementTree

from sandboxd.policy.environment import GO_MIRROR_VARIABLES
from sandboxd.policy.mirrors import without_credentials

Format = Callable[[bytes], str]
Shape = dict[str, "Shape"]  # the keys to keep, each with those below it; * stands for any name


def _keys(names: str) -> Shape:
    return {name: {} for name in names.split()}


_NPM_KEY = r"(?:@[\w.-]+:)?registry|replace-registry-host|cafile|strict-ssl"
_NPM_LINE = re.compile(rf"""(?i)\s*(["']?(?:{_NPM_KEY})["']?\s*=\s*)(.*)""")
_YARN_LINE = re.compile(rf"""(?i)("?(?:{_NPM_KEY})"?:?\s+)(.*)""")
_GO_LINE = re.compile(rf"((?:{'|'.join(GO_MIRROR_VARIABLES)})=)(.*)")
_YAML_LINE = re.compile(r"""( *)(- +)?(?:["']?([\w.@/-]+)["']?:(?: +|$))?(.*)""")
_COMMENT = re.compile(r"(^|\s+)[#;].*")

_PIP = _keys("index-url extra-index-url find-links no-index trusted-host cert")
_UV_INDEXES = _keys("index-url extra-index-url find-links no-index index-strategy")
_UV = _UV_INDEXES | _keys("allow-insecure-host native-tls system-certs tls-ca-store python-install-mirror")
_UV |= {"index": _keys("name url default explicit format"), "pip": _UV_INDEXES}
_CARGO: Shape = {
    "registry": _keys("default"),
    "registries": {"*": _keys("index protocol")},
    "source": {"*": _keys("registry replace-with directory local-registry")},
    "http": _keys("cainfo"),
}
_CONDA = _keys("channels default_channels channel_alias channel_priority ssl_verify")
_CONDA |= dict.fromkeys(("custom_channels", "custom_multichannels", "mirrored_channels"), _keys("*"))
_YARN = _keys("npmRegistryServer unsafeHttpWhitelist httpsCaFilePath caFilePath")
_YARN |= {"npmScopes": {"*": _keys("npmRegistryServer")}}
_MAVEN_REPOSITORY = _keys("id url layout") | dict.fromkeys(("releases", "snapshots"), _keys("enabled updatePolicy"))
_MAVEN: Shape = {
    "mirrors": {"mirror": _keys("id url mirrorOf layout mirrorOfLayouts blocked")},
    "profiles": {
        "profile": {
            "id": {},
            "activation": _keys("activeByDefault"),
            "repositories": {"repository": _MAVEN_REPOSITORY},
            "pluginRepositories": {"pluginRepository": _MAVEN_REPOSITORY},
        }
    },
    "activeProfiles": _keys("activeProfile"),
}


def cut_down(content: bytes, form: Format) -> str:
    """Empty if nothing is worth keeping, or if the file is not well formed."""
    try:
        return form(content) if content else ""
    except (ValueError, LookupError, RecursionError, configparser.Error, ElementTree.ParseError):
        return ""


def npm(content: bytes) -> str:
    # What follows a [section] is not a setting of npm's.
    return _matching_lines(re.split(r"(?m)^\[.*\]\s*$", _text(content))[0], _NPM_LINE)


def classic_yarn(content: bytes) -> str:
    return _matching_lines(_text(content), _YARN_LINE)


def go(content: bytes) -> str:
    return _matching_lines(content.decode(errors="replace"), _GO_LINE)  # Go skips a line that starts with a BOM


def pip(content: bytes) -> str:
    parser = configparser.RawConfigParser()
    parser.read_string(_text(content))
    lines = []
    for section in filter(re.compile(r"[A-Za-z]+").fullmatch, parser.sections()):
        settings = [
            f"{key} = " + "\n    ".join(values)
            for key, value in parser.items(section)
            if key.replace("_", "-").removeprefix("--") in _PIP
            and (values := [*filter(None, map(without_credentials, value.splitlines()))])
        ]
        lines += [f"[{section}]", *settings] if settings else []
    return "".join(f"{line}\n" for line in lines)


def uv(content: bytes) -> str:
    return _toml(content, _UV)


def cargo(content: bytes) -> str:
    return _toml(content, _CARGO)


def conda(content: bytes) -> str:
    return "".join(_yaml_lines(_text(content), _CONDA))


def yarn(content: bytes) -> str:
    return "".join(_yaml_lines(_text(content), _YARN))


def maven(content: bytes) -> str:
    kept = _pick_element(ElementTree.fromstring(content), _MAVEN)
    return "" if kept is None else ElementTree.tostring(kept, encoding="unicode") + "\n"


BY_FILE_NAME: dict[str, Format] = {
    ".npmrc": npm,
    "npmrc": npm,
    "pip.conf": pip,
    "uv.toml": uv,
    ".condarc": conda,
    "settings.xml": maven,
    "config.toml": cargo,
    "config": cargo,
}


def _text(content: bytes) -> str:
    return re.sub(r"\r\n?", "\n", content.decode(errors="replace").removeprefix("\ufeff"))


def _matching_lines(text: str, setting: re.Pattern[str]) -> str:
    found = filter(None, map(setting.fullmatch, text.split("\n")))
    return "".join(f"{line[1]}{value}\n" for line in found if (value := _plain(line[2])))


def _plain(value: str) -> str | None:
    plain = without_credentials(_COMMENT.sub("", value).strip())
    return plain and re.split("[#;]", plain)[0]  # to npm, a comment needs no space before it


def _below(shape: Shape, key: str) -> Shape | None:
    return shape.get(key, shape.get("*"))


def _toml(content: bytes, shape: Shape) -> str:
    kept = _pick(tomllib.loads(_text(content)), shape) or {}
    return "".join(f"{key} = {_toml_value(value)}\n" for key, value in kept.items())


def _pick(value: Any, shape: Shape | None) -> Any:
    """None if nothing is left of it."""
    if shape is None:
        return None
    if isinstance(value, list):
        return [kept for item in value if (kept := _pick(item, shape)) is not None] or None
    if isinstance(value, dict):
        table = {key: kept for key, item in value.items() if (kept := _pick(item, _below(shape, key))) is not None}
        return table if table and ("url" in table or "url" not in shape) else None
    if shape or not isinstance(value, str | bool):
        return None
    return without_credentials(value) if isinstance(value, str) else value


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml_value(key)} = {_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _pick_element(element: ElementTree.Element, shape: Shape | None) -> ElementTree.Element | None:
    if shape is None:
        return None
    copy = ElementTree.Element(_local_name(element))
    if not shape:
        copy.text = without_credentials((element.text or "").strip())
        return copy if copy.text else None
    children = (_pick_element(child, shape.get(_local_name(child))) for child in element)
    copy.extend([child for child in children if child is not None])
    return copy if len(copy) and (copy.find("url") is not None or "url" not in shape) else None


def _local_name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _yaml_lines(text: str, top: Shape) -> Iterator[str]:
    """Block style, and lists on one line, which is what these tools write. A YAML parser would slow every start."""
    open_keys: list[tuple[int, Shape | None]] = [(-1, top)]
    unwritten: dict[int, str] = {}  # by indent, the keys that have had no value yet
    for line in text.split("\n"):
        found = _YAML_LINE.fullmatch(line := _COMMENT.sub("", line).rstrip())
        if not line or not found:
            continue
        spaces, dash, key, value = found.groups()
        indent = len(spaces) + len(dash or "")
        open_keys = [entry for entry in open_keys if entry[0] < indent]
        unwritten = {depth: heading for depth, heading in unwritten.items() if depth < indent}
        shape = open_keys[-1][1]
        if key:
            shape = None if shape is None or dash else _below(shape, key)
            open_keys.append((indent, shape))
        is_whole = not value.startswith(tuple("{|>&*!")) and value.count("[") == value.count("]")
        if shape is not None and key and not value:
            unwritten[indent] = f"{line}\n"
        elif shape == {} and is_whole and (key or dash) and (plain := without_credentials(value)):
            yield from unwritten.values()
            unwritten = {}
            yield f"{line[: found.start(4)]}{plain}\n"

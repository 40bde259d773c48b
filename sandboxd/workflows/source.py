"""One Markdown file: its frontmatter as plain data, the line of each key, and its body."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from sandboxd.errors import Refusal
from sandboxd.files import read_whole
from sandboxd.policy.file import yaml_parser, yaml_problem
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows.basics import Json, Passage

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 20, 20_000, 4 << 20  # with each alias written out
_TAG = "tag:yaml.org,2002:"
_KINDS = {_TAG + kind for kind in "str int float bool null timestamp value merge seq map".split()}


@dataclass
class Source:
    shown: str  # its name in messages
    path: str  # from the repository's root
    keys: Json = field(default_factory=dict)
    lines: dict[Location, int] = field(default_factory=dict)
    body: list[Passage] = field(default_factory=list)

    def place(self, location: Location) -> str:
        """FILE:LINE, of the key or the nearest one above it."""
        above = (location[:length] for length in range(len(location), 0, -1))
        return f"{self.shown}:{next((self.lines[each] for each in above if each in self.lines), 1)}"

    def refusal(self, location: Location, problem: str) -> Refusal:
        return Refusal(f"{self.place(location)}: {Invalid(location, problem)}")

    def move(self, old: Location, new: Location) -> None:
        """What is said of a key under its present name then points at the line of its older one."""
        self.lines |= {(*new, *at[len(old) :]): line for at, line in self.lines.items() if at[: len(old)] == old}


def load(file: Path, root: Path, shown: str | None = None) -> Source:
    source = Source(shown or os.path.relpath(file), os.path.relpath(file, root))
    lines = _text(file, source.shown).split("\n")
    start, end = next((number for number, line in enumerate(lines) if line), 0), -1
    if lines[start].strip() == "---":
        if "---" not in lines[start + 1 :]:
            raise Refusal(f"{source.shown}:{start + 1}: the frontmatter is never closed; end it with a line of `---`")
        end = lines.index("---", start + 1)
        _Frontmatter(source).read("\n".join([""] * (start + 1) + lines[start + 1 : end] + [""]))
    source.body = [Passage(source.path, end + 2, "\n".join(lines[end + 1 :]))]
    return source


def load_yaml(file: Path, root: Path) -> Source:
    """A file that is all keys."""
    source = Source(os.path.relpath(file), os.path.relpath(file, root))
    _Frontmatter(source).read(_text(file, source.shown))
    return source


def _text(file: Path, shown: str) -> str:
    if os.path.exists(file) and not file.is_file():
        raise Refusal(f"{shown} is not a file; name a Markdown file")
    too_large = f"{shown}:1: this file may have at most {MAX_FILE_BYTES >> 20} MiB; move text to another"
    content = read_whole(str(file), MAX_FILE_BYTES, too_large, shown)
    try:
        text = decoded(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refusal(f"{shown}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise Refusal(f"{shown}:1: this holds a NUL character; save it as UTF-8 text")
    return text


def decoded(content: bytes) -> str:
    """However an editor saved it."""
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    return "\n".join(line.rstrip(" \t") for line in re.split("\r\n?|\n", text))


class _Frontmatter:
    """Builds values from the parser's nodes, which alone know how each was written."""

    def __init__(self, source: Source) -> None:
        self._source, self._values, self._characters = source, 0, 0

    def read(self, text: str) -> None:
        shown = self._source.shown
        try:
            top = yaml_parser("safe").compose(text)
        except MarkedYAMLError as error:
            raise Refusal(f"{shown}:{yaml_problem(error)}") from None
        except YAMLError as error:
            line = text.count("\n", 0, getattr(error, "position", 0)) + 1
            raise Refusal(f"{shown}:{line}: YAML does not allow a control character; remove it") from None
        except (RecursionError, ValueError, OverflowError, AssertionError):
            raise Refusal(f"{shown}:1: this YAML nests too deeply, or holds a value that cannot be read") from None
        if top is not None and not isinstance(top, MappingNode):
            raise Refusal(f"{shown}:{top.start_mark.line + 1}: expected keys, each followed by a colon and a space")
        self._source.keys = {} if top is None else self._value(top, (), 0)

    def _value(self, node: Node, at: Location, depth: int) -> Any:
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH or self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values and {MAX_CHARACTERS >> 20} MiB, nested {MAX_DEPTH} deep"
            raise self._source.refusal(at[:1], f"the frontmatter may have {limits}; use fewer aliases")
        if node.tag not in _KINDS:
            raise self._source.refusal(at, "YAML takes a word that starts with ! for a tag; put the value in quotes")
        if isinstance(node, ScalarNode):
            if re.search("[\0\ud800-\udfff]", node.value):
                raise self._source.refusal(at, "this escape is a NUL, or half of a character; write the character")
            return _scalar(str(node.tag).removeprefix(_TAG), node.value)
        if isinstance(node, MappingNode):
            return self._mapping(node, at, depth + 1)
        self._source.lines |= {(*at, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
        return [self._value(item, (*at, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: MappingNode, at: Location, depth: int) -> Json:
        own: Json = {}
        merged: Json = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._source.refusal(at, "expected a word before the colon; quote a value that starts with {")
            if key.tag == _TAG + "merge":
                for each in value.value if isinstance(value.value, list) and value.id == "sequence" else [value]:
                    if not isinstance(each, MappingNode):
                        raise self._source.refusal(at, "`<<` takes the alias of a mapping")
                    merged = self._value(each, at, depth) | merged
                continue
            self._value(key, at, depth)
            self._source.lines[(*at, key.value)] = key.start_mark.line + 1
            if key.value in own:
                raise self._source.refusal((*at, key.value), "this key is given twice; keep one")
            own[key.value] = self._value(value, (*at, key.value), depth)
        return merged | own


def _scalar(kind: str, text: str) -> object:
    """A number that would be written differently, such as 3.10 or 007, stays text, as a date does."""
    if kind in ("null", "bool"):
        return None if kind == "null" else text.lower() == "true"
    if kind == "int" and re.fullmatch("0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    if kind == "float" and re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
        return float(text)
    return text


def texts(value: object, at: Location = ()) -> Iterator[tuple[Location, str]]:
    if isinstance(value, str):
        yield at, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts(each, (*at, key))


def place(sources: Sequence[Source], merged: Json, location: Location) -> str:
    """FILE:LINE of a key of the merged frontmatter: in the file that has the most of its path, and its value."""

    def follow(source: Source) -> tuple[tuple[int, bool], str]:
        ours: Any = source.keys
        whole: Any = merged
        at: Location = ()
        for step in location:
            if isinstance(step, int) and isinstance(whole, list) and isinstance(ours, list) and step < len(whole):
                if (whole := whole[step]) not in ours:
                    break
                at, ours = (*at, ours.index(whole)), whole
            elif isinstance(whole, dict) and isinstance(ours, dict) and step in ours and step in whole:
                at, ours, whole = (*at, step), ours[step], whole[step]
            else:
                break
        return (len(at), ours == whole and bool(at)), source.place(at)

    return max(map(follow, sources), key=lambda found: found[0])[1]

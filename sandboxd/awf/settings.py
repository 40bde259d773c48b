"""What a call asks for: its flags, over its config file, over the variables that AWF reads."""

from __future__ import annotations

from sandboxd.awf.files import read_document
from sandboxd.awf.table import BY_FLAG, BY_KEY, SETTINGS, Setting
from sandboxd.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

_SECTIONS = {key[:at] for key in BY_KEY for at, char in enumerate(key) if char == "."}
_MAX_TARGETS = 100_000  # of all aliases together; a few lines of YAML can name far more
_EXPECTED = {
    "switch": "true or false",
    "count": "a whole number above 0",
    "number": "a number above 0",
    "commas": "a list of text",
    "many": "a list of text",
    "lists": f"a mapping of names to lists of text, with at most {_MAX_TARGETS:,} in all",
}


class Settings:
    def __init__(self, words: list[str]) -> None:
        self.values: dict[str, Any] = {}  # by each setting's name
        self.origins: dict[str, str] = {}  # how each was spelt, for messages
        self.command: list[str] = []
        rest = words[::-1]
        while rest and (word := rest.pop()) != "--":
            if word.startswith("-") and word != "-":
                self._read_flag(word, rest)
            else:
                self.command.append(word)
        self.command += reversed(rest)

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def refusal(self, name: str, problem: str) -> Refusal:
        return Refusal(f"{self.origins[name]}: {problem}")

    def complete(self, environment: Mapping[str, str]) -> None:
        """Adds what the flags left unsaid."""
        if (path := self.get("--config")) is not None:
            self._read_section("stdin" if path == "-" else path, "", read_document(path))
        for setting in SETTINGS:
            is_unsaid = setting.variable and setting.name not in self.values
            if is_unsaid and (value := environment.get(setting.variable, "").strip()):
                self._set(setting, setting.variable, value)

    def _read_flag(self, word: str, rest: list[str]) -> None:
        """`rest` has the words that follow, last first."""
        is_long = word.startswith("--")
        flag, has_value, value = word.partition("=") if is_long else (word[:2], word[2:], word[2:])
        if not (setting := BY_FLAG.get(flag)):
            hint = _nearest(flag, BY_FLAG) or "a command's own options go after `--`"
            raise Refusal(f"unknown option {flag[:80]}; {hint}")
        if setting.kind == "switch":
            if has_value and is_long:
                raise Refusal(f"{flag} takes no value")
            if has_value:  # as in -kb
                rest.append(f"-{value}")
            return self._set(setting, flag, True)
        if setting.kind == "optional":
            return self._set(setting, flag, value or "default")
        if not has_value:
            if not rest:
                raise Refusal(f"{flag} needs a value")
            value = rest.pop()
        return self._set(setting, flag, [*self.get(setting.name, ()), value] if setting.kind == "many" else value)

    def _read_section(self, source: str, prefix: str, section: object) -> None:
        if not isinstance(section, dict):
            raise Refusal(f"{source}: {prefix[:-1] or 'a config'} must be a mapping of keys")
        for name, value in section.items():
            key = f"{prefix}{name}"
            if "." in str(name) or (key not in BY_KEY and key not in _SECTIONS):
                hint = _nearest(key, [*BY_KEY, *_SECTIONS]) or "docs/awf.md lists the keys"
                hint = "write each part as a mapping of its own" if key in BY_KEY else hint
                raise Refusal(f"{source}: unknown key {key[:80]}; {hint}")
            if value is None:
                continue
            if key in _SECTIONS:
                self._read_section(source, f"{key}.", value)
            elif key in self.values:
                _checked(BY_KEY[key], f"{source}: {key}", value)
            else:
                self._set(BY_KEY[key], f"{source}: {key}", value)

    def _set(self, setting: Setting, origin: str, value: object) -> None:
        self.values[setting.name], self.origins[setting.name] = _checked(setting, origin, value), origin


def _checked(setting: Setting, origin: str, value: Any) -> Any:
    kind = setting.kind
    if kind == "any" or (kind == "switch" and isinstance(value, bool)):
        return value
    if kind in ("text", "optional") and _is_text(value):
        return str(value)
    if "|" in kind or kind == "github-oidc":
        if isinstance(value, str) and value.strip().lower() in kind.split("|"):
            return value.strip().lower()
        raise Refusal(f"{origin}: choose from {kind.replace('|', ', ')}")
    if kind in ("count", "number") and _is_text(value):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            number = 0
        if 0 < number < 1e15 and (kind == "number" or number.is_integer()):
            return int(number) if number.is_integer() else number
    if kind == "commas" and _is_texts(items := value if isinstance(value, list) else [value]):
        return [part for item in items for part in map(str.strip, str(item).split(",")) if part]
    if kind == "many" and _is_texts(value):
        return [*map(str, value)]
    if kind == "lists" and isinstance(value, dict):
        size = sum(len(each) for each in value.values() if isinstance(each, list))
        if size <= _MAX_TARGETS and all(map(_is_texts, value.values())):
            return value
    raise Refusal(f"{origin}: expected {_EXPECTED.get(kind, 'text')}")


def _is_text(value: object) -> bool:
    """YAML reads a port, or a tag such as 1.0, as a number."""
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _nearest(word: str, known: Iterable[str]) -> str:
    import difflib

    return "".join(f"the nearest is {each}" for each in difflib.get_close_matches(word[:200], [*known], 1, 0.7))

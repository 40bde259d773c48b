"""Fills a tool's settings from the caller's variables, and learns which of them are secrets."""

import itertools
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from sandboxd.errors import Refusal
from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.policy.environment import MIN_SECRET_LENGTH, is_harmless

_REFERENCE = re.compile(
    r"\$\$(?=\{)|\$\{(?P<name>[A-Za-z_]\w*)\}|\$\{\{\s*(?:(?P<context>secrets|env|vars|github)\.(?P<key>\w+)\s*\}\})?",
    re.ASCII,
)
_PATH = re.compile(
    r"(?=.*[/._-].*[/._-]|.{,19}\Z)(/[\w.@ -]{1,31}){1,100}/?"
)  # and not base64 that begins with a slash
_SCHEME = re.compile(r"(?i)\A(?:bearer|basic|token) +")


def literal_secrets(name: str, text: str) -> list[str]:
    """The credentials that a setting spells out. In a script, only a token's shape counts: `token=...` is code."""
    if name == "script":
        return [word for word in re.findall(r"[\w.-]{20,}", text, re.ASCII) if holds_a_credential(word)]
    value = _SCHEME.sub("", text.strip())
    is_credential = holds_a_credential(text) or (names_a_credential(name) and not value.startswith("/"))
    found = with_its_parts(value)[not is_credential :]
    return [each for each in found if len(each) >= MIN_SECRET_LENGTH and not _REFERENCE.search(each)]


def named_words(words: Sequence[str]) -> list[tuple[str, str]]:
    """Each with the option before it, which may say that it is a credential."""
    pairs = itertools.pairwise(["", *words])
    return [(before if re.fullmatch(r"--[\w-]+", before) else "args", word) for before, word in pairs]


def with_its_parts(secret: str) -> list[str]:
    """A server may echo only the password in a URL, an option's value, or one line of a key."""
    parts = re.findall(r"://[^\s/@:]*:([^\s/@]+)@", secret)
    parts += (
        value for name, value in re.findall(r"([\w-]{1,50})=([^\s&;/][^\s&;]*)", secret) if names_a_credential(name)
    )
    parts += re.findall(r"[A-Za-z0-9+/=]{32,}", secret) if "\n" in secret else ()
    return [secret, *(part for each in parts for part in (each, unquote(each)) if len(part) >= MIN_SECRET_LENGTH)]


class Templates:
    def __init__(self, callers: Mapping[str, str], passed: set[str]) -> None:
        """`passed` are the variables that the policy gives to the agent by name."""
        self.secrets: dict[str, str] = {}  # and what each is
        self._callers, self._passed = callers, passed

    def note_literals(self, name: str, text: str) -> None:
        self.secrets |= dict.fromkeys(literal_secrets(name, text), f"a tool's {name}")

    def fill(self, name: str, text: str | None, own: Mapping[str, str] | None = None) -> str:
        """`name` is the setting's, and `own` the tool's variables. With no text, it is the caller's of that name."""
        if text is None:
            return self._variable(name, name)
        self.note_literals(name, text)

        def value_of(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            if own and found["name"] in own:
                return own[found["name"]]
            if not (variable := found["name"] or found["key"]):
                raise Refusal(
                    f"{name}: an expression cannot be worked out here; put it in a variable, and write ${{NAME}}"
                )
            is_githubs = found["context"] == "github"
            return self._variable(name, f"GITHUB_{variable.upper()}" if is_githubs else variable)

        return _REFERENCE.sub(value_of, str(text))

    def _variable(self, setting: str, name: str) -> str:
        """Whatever the agent could not see anyway is a secret."""
        value = self._callers.get(name, "").strip("\r\n")  # a pasted secret often ends in a newline
        if not value and not (is_harmless(name) and name in self._callers):  # a workflow leaves a missing one empty
            raise Refusal(f"{setting}: {name} is not set (under sudo, add --preserve-env=HOME,{name})")
        is_credential = names_a_credential(name) or holds_a_credential(value)
        is_path = _PATH.fullmatch(value) and not names_a_credential(setting)
        if is_credential or not (is_harmless(name) or name in self._passed or is_path):
            if len(secret := _SCHEME.sub("", value.strip())) >= MIN_SECRET_LENGTH:
                self.secrets |= dict.fromkeys(with_its_parts(secret), f"the value of {name}")
            elif is_credential:
                raise Refusal(
                    f"{setting}: {name} has under {MIN_SECRET_LENGTH} characters, too few to mask; "
                    "if it is no secret, write its value in the policy"
                )
        return value

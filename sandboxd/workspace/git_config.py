"""Reading git's configuration, and writing it without credentials."""

import os
import re
import stat
import subprocess
from functools import cache

from sandboxd.errors import Refusal
from sandboxd.policy.credentials import holds_a_credential, names_a_credential

MAX_CONFIG_BYTES = 4 << 20

Entry = tuple[str, str | None]

# A file with none of these is taken as it is.
_WORTH_PARSING = re.compile(rb"(?i)extraheader|credential|include|hookspath|token|secret|pass|key|auth|://[^/]*@|\\\n")
_PLAIN_HEADER = re.compile(r'\[([A-Za-z]+)(?: "([ !#-\[\]-~]*)")?\]')  # no quote or backslash
_WORD = r"[!$-:<-\[\]-~]+"  # nor a comment's mark
_PLAIN_SETTING = re.compile(rf"\t([A-Za-z][A-Za-z0-9]*) = ({_WORD}(?: {_WORD})*)")
_URL_WITH_USER = re.compile(r"(?i)(?<=://)[^/\s]*@")
_WEB_URL_WITH_USER = re.compile(r"(?i)(https?://)[^/\s]*@")


def read_small_file(path: str) -> bytes | None:
    """None unless it is a regular file that can be read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return None
            if status.st_size > MAX_CONFIG_BYTES:
                raise Refusal(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, too large to check for credentials")
            return file.read()
    except OSError:
        return None


def needs_care(content: bytes) -> bool:
    return bool(_WORTH_PARSING.search(content)) or holds_a_credential(os.fsdecode(content))


@cache  # a submodule's is met twice
def parse(content: bytes, search_path: str) -> list[Entry] | None:
    """None if git is missing or cannot read it."""
    entries = read_plain(content)
    return ask_git(content, search_path) if entries is None else entries


def read_plain(content: bytes) -> list[Entry] | None:
    """None unless every line is of the plain kind that git itself writes. Starting git is a fifth of a start-up."""
    entries: list[Entry] = []
    section = None
    for line in content.decode("latin-1").split("\n"):
        if header := _PLAIN_HEADER.fullmatch(line):
            section = header[1].lower() + ("" if header[2] is None else f".{header[2]}")
        elif section and (setting := _PLAIN_SETTING.fullmatch(line)):
            entries.append((f"{section}.{setting[1].lower()}", setting[2]))
        elif line:
            return None
    return entries


def ask_git(content: bytes, search_path: str) -> list[Entry] | None:
    command = ["git", "config", "--file", "-", "--no-includes", "--null", "--list"]
    environment = {"PATH": f"{os.defpath}:/usr/local/bin:{search_path}", "GIT_CONFIG_NOSYSTEM": "1"}
    try:
        done = subprocess.run(command, input=content, capture_output=True, env=environment, cwd="/", check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    items = (item.partition("\n") for item in os.fsdecode(done.stdout).split("\0")[:-1])
    return [(key, value if separator else None) for key, separator, value in items]


def without_credentials(entries: list[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    for key, value in entries:
        section, name = key.partition(".")[0], key.rpartition(".")[2]
        if section == "credential" or name in ("extraheader", "smtppass") or names_a_credential(name):
            continue
        if _WEB_URL_WITH_USER.search(key) or holds_a_credential(key):
            continue
        if value is not None:
            value = without_url_credentials(value)
            if holds_a_credential(value):
                value = _URL_WITH_USER.sub("", value)
            if holds_a_credential(value):
                continue
        kept.append((key, value))
    return kept


def without_url_credentials(text: str) -> str:
    return _WEB_URL_WITH_USER.sub(r"\1", text)


def is_include(key: str) -> bool:
    return key.partition(".")[0] in ("include", "includeif") and key.endswith(".path")


def is_hooks_path(key: str) -> bool:
    return key == "core.hookspath"


def render(entries: list[Entry]) -> str:
    lines, open_section = [], None
    for key, value in entries:
        header, _, name = key.rpartition(".")
        if header != open_section:
            section, dot, subsection = header.partition(".")
            lines.append(f"[{section} {_quoted(subsection)}]" if dot else f"[{section}]")
            open_section = header
        lines.append(f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}")
    return "".join(line + "\n" for line in lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

"""Which paths a commit may have, and which of them are protected."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from sandboxd.outputs.item import Rejected

MAX_PATH_BYTES = 1024
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # with those that reorder text
_PROTECTED_NAMES = """
    package.json package-lock.json yarn.lock pnpm-lock.yaml npm-shrinkwrap.json bun.lockb bunfig.toml
    deno.json deno.jsonc deno.lock global.json nuget.config directory.packages.props mix.exs mix.lock go.mod go.sum
    stack.yaml stack.yaml.lock pom.xml build.gradle build.gradle.kts settings.gradle settings.gradle.kts
    gradle.properties requirements.txt pipfile pipfile.lock pyproject.toml setup.py setup.cfg uv.lock gemfile
    gemfile.lock codeowners design.md readme.md contributing.md changelog.md security.md code_of_conduct.md
    agents.md claude.md gemini.md
""".split()
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}


def checked(raw: bytes) -> str:
    """Raises Rejected."""
    if len(raw) > MAX_PATH_BYTES:
        raise Rejected(f"a path is over {MAX_PATH_BYTES:,} bytes; shorten it")
    try:
        path = raw.decode()
    except UnicodeDecodeError:
        raise Rejected(f"the path {raw[:200]!r} is not UTF-8; rename it") from None
    if _CONTROL.search(path):
        raise Rejected(f"the path {path!r} has a control character; rename it")
    if not {"", ".git", "git~1"}.isdisjoint(folded(path).split("/")):  # `.` and `..` fold to nothing
        raise Rejected(f"the path {path!r} could lead out of the checkout or into .git; rename it")
    return path


def folded(path: str) -> str:
    """The same for all the spellings that macOS or Windows takes for one file."""
    if not path.isascii():
        path = "".join(each for each in unicodedata.normalize("NFC", path) if unicodedata.category(each) != "Cf")
    names = path.upper().casefold().replace("\\", "/").split("/")
    return "/".join((name.partition(":")[0] or name).rstrip(". ") for name in names)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """`*` stops at a slash, `**` does not, and a slash at the end stands for all beneath."""
    return any(_compiled(each).fullmatch(path) for each in patterns)


@lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/|\*\*|\*)", pattern.removeprefix("./").lstrip("/") + "**" * pattern.endswith("/"))
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts))


def is_protected(path: str, exclude: Iterable[str]) -> bool:
    """Excluding a name leaves dot directories protected, and excluding a directory leaves the names in it so."""
    directory, _, name = folded(path).rpartition("/")
    # Exceptions go by the path as it is spelt, or `*.md` would admit `a.md:b.yml`.
    path, exclude = path.lower(), [each.lower() for each in exclude]
    directories = [each for each in exclude if each.endswith("/")]
    if matches(path, set(exclude).difference(directories)):
        return False
    by_name = name in _PROTECTED_NAMES and path.rpartition("/")[2] not in exclude
    return by_name or (directory.startswith(".") and not matches(path, directories))


def runs_when_pushed(path: str) -> bool:
    return folded(path).startswith((".github/workflows/", ".github/actions/"))

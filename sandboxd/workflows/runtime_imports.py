"""Finds what a `{{#runtime-import}}` names."""

import re
from pathlib import Path

from sandboxd.errors import Refusal, explain
from sandboxd.workflows.basics import Passage
from sandboxd.workflows.source import decoded
from sandboxd.workflows.template import Mark

MAX_BYTES = 1 << 20
FETCH_SECONDS = 30
_DIRECTORIES = (".github", ".agents")


def load(mark: Mark, root: Path) -> Passage | None:
    """None for an optional one that is missing."""
    name, first, last = mark.text, 1, None
    if lines := re.fullmatch(r"(.+):([0-9]{1,7})-([0-9]{1,7})", name):
        name, first, last = lines[1], int(lines[2]), int(lines[3])
    try:
        name, content = (name, _fetch(name)) if "://" in name else _read(name, root.resolve())
        if len(content) > MAX_BYTES:
            raise ValueError(f"it may have at most {MAX_BYTES >> 20} MiB")
        text = decoded(content)
        if last is not None:
            if not 1 <= first <= last <= len(rows := text.removesuffix("\n").split("\n")):
                raise ValueError(f"its lines are 1-{len(rows)}")
            text = "\n".join(rows[first - 1 : last])
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and mark.kind == "import?":
            return None
        cause = explain(error) if getattr(error, "strerror", None) else error
        raise Refusal(f"{mark.place}: cannot import {mark.text[:200]}: {cause}") from None
    if first == 1 and (frontmatter := re.match(r"(?s)---\n(?:.*?\n)??---(?:\n|\Z)", text)):
        first, text = 1 + frontmatter[0].count("\n"), text[frontmatter.end() :]
    return Passage(name, first, text)


def _read(name: str, root: Path) -> tuple[str, bytes]:
    is_rooted = name.lstrip("/").partition("/")[0] in _DIRECTORIES
    for start in ("",) if is_rooted else (".github", ".github/workflows"):
        try:
            path = (root / start / (name.lstrip("/") if is_rooted else name)).resolve()
        except RuntimeError:
            raise ValueError("its links form a loop") from None
        if not any(path.is_relative_to(root / each) for each in _DIRECTORIES):
            raise ValueError("it must be in .github or .agents, as must what a link points to")
        if path.is_file():
            with open(path, "rb") as file:
                return str(path.relative_to(root)), file.read(MAX_BYTES + 1)
    raise FileNotFoundError("there is no such file; if it is optional, write {{#runtime-import? ...}}")


def _fetch(url: str) -> bytes:
    import http.client
    import urllib.error
    import urllib.request

    if not url.startswith("https://"):
        raise ValueError("an address must start with https://")
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
            if not response.url.startswith("https://"):
                raise ValueError("it leads to an address that is not https")
            content: bytes = response.read(MAX_BYTES + 1)
            return content
    except urllib.error.HTTPError as error:
        raise (FileNotFoundError if error.code == 404 else OSError)(f"the server answered {error.code}") from None
    except http.client.HTTPException as error:
        raise ValueError(f"the exchange failed: {type(error).__name__}") from None

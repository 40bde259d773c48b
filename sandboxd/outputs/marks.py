"""What sandboxd notes in the bodies that it writes, as HTML comments.

They are a body's last paragraph. The agent can quote a mark in a code block, but never has the last word.
"""

import re
from datetime import UTC, datetime, timedelta

from markdown_it import MarkdownIt

from sandboxd.outputs.item import Json

KEY = "sandboxd-key"  # of the item that made it
EDIT = "sandboxd-edit"  # of an item that changed it
ROLE = "sandboxd-role"  # of an issue that no create_issue asked for
WORKFLOW = "gh-aw-workflow-id"
TRACKER = "gh-aw-tracker-id"
EXPIRES = "gh-aw-expires"

Marks = list[tuple[str, str]]
_MARK = re.compile(r"<!-- ((?:sandboxd|gh-aw)-[a-z-]+): (.*) -->")
_HOURS = {"h": 1, "d": 24, "w": 7 * 24, "m": 30 * 24, "y": 365 * 24}


def split(body: str | None) -> tuple[str, Marks]:
    body = (body or "").replace("\r\n", "\n").rstrip()  # as a browser saves it
    text, _, last = body.rpartition("\n\n")
    found = [_MARK.fullmatch(line) for line in last.split("\n")]
    return (text, [(each[1], each[2]) for each in found if each]) if all(found) else (body, [])


def join(text: str, marks: Marks) -> str:
    return "\n\n".join(filter(None, [text, "\n".join(f"<!-- {name}: {value} -->" for name, value in marks)]))


def of(post: Json, name: str) -> str | None:
    return dict(split(post["body"])[1]).get(name)


def has(post: Json, name: str, value: str) -> bool:
    """Anywhere outside code, since people and other bots add to bodies."""
    if (mark := join("", [(name, value)])) not in (body := post["body"] or ""):
        return False
    blocks = (each.content.strip() for each in MarkdownIt().parse(body) if each.type == "html_block")
    return (name, value) in split(body)[1] or mark in blocks


def safe(value: str) -> str:
    """A workflow's name may hold what would end the comment."""
    return re.sub(r"[<>\s]+", " ", value).strip()


def time_in(hours: int) -> str:
    """In GitHub's form, which sorts as text."""
    return f"{datetime.now(UTC) + timedelta(hours=hours):%Y-%m-%dT%H:%M:%SZ}"


def expiry(setting: str | int | bool) -> Marks:
    if setting is False:
        return []
    text = "7" if setting is True else str(setting).lower()
    hours = int(text.rstrip("hdwmy")) * _HOURS.get(text[-1], 24)
    return [(EXPIRES, time_in(min(hours, 100 * _HOURS["y"])))] if hours else []

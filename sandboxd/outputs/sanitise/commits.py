"""A commit's message is plain text: nothing in it is code, and some of its lines are orders."""

import re

from sandboxd.outputs.sanitise import words
from sandboxd.outputs.sanitise.inline import TRAILING
from sandboxd.outputs.sanitise.review import Review
from sandboxd.outputs.sanitise.rules import redacted

_URL = re.compile(r"(?:https?://|ftp://|(?<![a-z0-9/.-])www\.)[^\s<>/?#]*+", re.ASCII | re.I)
_PATH = re.compile(r"[^\s<>]*+", re.ASCII)
_TRAILER = re.compile(r"^[ \t]*+([\w-]+-by|on-behalf-of|(?:skip|request)-checks)[ \t]*:", re.I | re.MULTILINE)
_SKIP = re.compile(r"\[((?:skip|no)[ _-]\w++|\w++[ _-]skip)\]|\*\*\*(NO_CI)\*\*\*", re.I)


def review_message(review: Review) -> None:
    text, at = review.text, 0
    while origin := _URL.search(text, at):
        start, at = origin.span()
        implied = "" if "//" in origin[0] else "http://"
        allowed = review.rules.may_link(implied + origin[0].rstrip(TRAILING + ")]`"))
        if not allowed or review.rules.refers_elsewhere(text[start : start + 500]):
            url = (origin[0] + "".join(path[0] for path in [_PATH.match(text, at)] if path)).rstrip(TRAILING + ")]`")
            if url.lower() not in ("www", "http://", "https://", "ftp://"):
                review.replace(start, at := start + len(url), redacted(url))
    for sign in re.finditer("[@#]|(?i:gh-)", text):
        if sign[0] == "@":
            is_live = words.is_forbidden_mention(review, text, sign.start())
        else:
            is_live = bool(words.forbidden_reference(review, text, sign.start()))
        if is_live:
            review.replace(*sign.span(), words.widened(sign[0]))
    for trailer in _TRAILER.finditer(text):
        review.replace(*trailer.span(), f"({trailer[1]})")
    review_subject(review)


def review_subject(review: Review) -> None:
    """Also for titles, since a squash merge makes a commit of one."""
    for order in _SKIP.finditer(review.text):
        review.replace(*order.span(), f"({order[1] or order[2]})")
    review.code.clear()
    words.part_closing_keywords(review, review.text.replace("`", "*"))

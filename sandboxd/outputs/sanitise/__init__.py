"""Makes the agent's text safe to publish on GitHub, and leaves what is harmless as it was written.

A text is read and edited until a reading finds nothing to edit. So no edit can join two harmless parts into a harmful
whole unnoticed, and sanitising twice changes nothing.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from sandboxd.outputs.sanitise import blocks, commits, paragraphs, tags, words
from sandboxd.outputs.sanitise.characters import is_visible, one_line, visible, without_markers
from sandboxd.outputs.sanitise.inline import COMMAND, MAX_TICKS, Inline
from sandboxd.outputs.sanitise.review import Review, TooIntricate
from sandboxd.outputs.sanitise.rules import Rules

__all__ = ["Rules", "commit_message", "is_visible", "line", "literal", "markdown"]

MAX_READINGS = 8
CUT = "\n\n(truncated)"
_BEFORE_BLOCK = re.compile(rf"[-+*>0-9.) ]*+(?=~~~|```++[^`]*+$|\[\^|{paragraphs.MAY_DEFINE.pattern})")
# A bot trims a comment before it looks for its command, so no space or indent may hide one there.
_LEADING_BLANKS = re.compile(rf"\A(?:\s++(?={COMMAND.pattern})|(?:[ \t]*+\n)++)")


def markdown(text: str, rules: Rules, limit: int) -> str:
    """Whatever is appended should follow a blank line."""
    return _within(limit, text, CUT, lambda part: _settled(part, rules, _review_markdown, _fenced))


def line(text: str, rules: Rules, limit: int) -> str:
    """Safe both as a title and inside Markdown."""
    return _within(limit, text, "…", lambda part: _settled(one_line(part), rules, _review_line, _bare_words))


def commit_message(text: str, rules: Rules, limit: int) -> str:
    return _within(limit, text, CUT, lambda part: _settled(part, rules, commits.review_message, _bare_words))


def literal(text: str) -> str:
    """A code span that is safe in a table's cell."""
    text, ticks = _apart_from_ticks(without_markers(one_line(text)).replace("|", "\\|"), shortest=1)
    space = " " * (text.startswith(("`", " ")) or text.endswith(("`", " ")) or not text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _within(limit: int, text: str, notice: str, clean: Callable[[str], str]) -> str:
    """Cutting can turn code into prose, so what is left is cleaned again, and may grow."""
    read = 4 * limit + 4096
    whole = clean(text[:read])
    if len(whole) <= limit and len(text) <= read:
        return whole
    room, margin = limit - len(notice), 0
    while room > 0:
        cut = clean(clean(whole[:room]) + notice)
        if len(cut) <= limit:
            return cut
        margin = max(len(cut) - limit, 4 * margin)
        room -= min(margin, (room + 1) // 2)
    return "…"[:limit]


def _settled(text: str, rules: Rules, read: Callable[[Review], None], last_resort: Callable[[str], str]) -> str:
    original = text
    with suppress(TooIntricate):
        for _ in range(MAX_READINGS):
            read(review := Review(_trimmed(text), rules))
            if not review.edits:
                return review.text
            text = review.edited()
    return last_resort(_trimmed(original))


def _trimmed(text: str) -> str:
    return _LEADING_BLANKS.sub("", without_markers(visible(text))).rstrip(" \t\n")


def _review_markdown(review: Review) -> None:
    definitions: list[paragraphs.Definition] = []
    prose, code_blocks = blocks.read(review), review.code.copy()
    for block in prose:
        layout = paragraphs.lay_out(review, block, definitions) if block.kind == "paragraph" else paragraphs.Layout()
        edits = len(review.edits)
        Inline(review, block, layout).read()
        if len(review.edits) == edits:  # an edit may yet take a bar out of the count, as one in a code span
            for bar in layout.extra_bars:
                review.insert(block.start + bar, "\\")
    paragraphs.drop_unused(review, definitions)
    review.code.sort()
    words.part_closing_keywords(review, review.text, code_blocks)
    if not review.edits:  # an edit may yet close one, or make text of it
        tags.close_all(review)


def _review_line(review: Review) -> None:
    if spaces := len(review.text) - len(review.text.lstrip(" ")):
        review.replace(0, spaces, "")
    if opener := _BEFORE_BLOCK.match(review.text):
        review.insert(opener.end(), "\\")  # at the start of a line, it would open a fence or define a label
    Inline(review, blocks.Block("heading", 0, review.text, [0], False), paragraphs.Layout(), is_title=True).read()
    commits.review_subject(review)


def _fenced(text: str) -> str:
    text, fence = _apart_from_ticks(text, shortest=3)
    return f"{fence}\n{text}\n{fence}"


def _bare_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text))


def _apart_from_ticks(text: str, shortest: int) -> tuple[str, str]:
    """The text, and a run of backticks longer than any in it."""
    text = re.sub(f"`{{{MAX_TICKS - 1}}}(?=`)", r"\g<0> ", text)
    return text, "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])

"""Finds the blocks with markdown-it, and edits each place where GitHub's parser might find others.

Tables, definitions and underlined headings are left inside paragraphs, which is where GitHub's parser looks for them.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from sandboxd.outputs.sanitise import drawings
from sandboxd.outputs.sanitise.review import Review, TooIntricate

MAX_DEPTH = 40  # a list counts twice
MAX_FENCE = 200  # GitHub's parser stops counting at 255
FOOTNOTE = re.compile(r"\[\^[^\] \t\n]++\]:")
DIVIDER = re.compile(r"=++[ \t]*+$|[:| \t]*+-[-:| \t]*+$", re.MULTILINE)  # under a heading, or a table's first row
BLOCK_START = re.compile(r"(?:[-+*]|[0-9]{1,9}[.)]|#{1,6})(?:[ \t]|$)|>|```|~~~|<[^\n]*>[ \t]*$", re.MULTILINE)
_LANGUAGE = re.compile(r"[ \t]*(?:[\w+#.,:/{}-]{1,40}(?![^ \t]))?")
_CHECKBOX = re.compile(r"\[[ xX]\]([ \t]++)")
_SPACES_UNDER_EMPTY_ITEM = re.compile(r"\n[-+*>0-9.) \t]++(?=\n([> \t]++)(?<!>)$)", re.MULTILINE)
_PREFIX = re.compile(r"[-+*>0-9.) \t]*")
_ODD_SPACE_AFTER_TAG = re.compile(r"<[^>\n]*+>[ \t]*+[^\S \t\n]\s*?$", re.MULTILINE)


@dataclass
class Block:
    kind: Literal["paragraph", "heading", "html"]
    start: int
    text: str  # as in the source, but with spaces for the marks of the quotes around it
    lines: list[int]  # where in `text` the content of each begins
    is_nested: bool


@dataclass
class _Reading:
    review: Review
    budget: int
    blocks: list[Block] = field(default_factory=list)
    paragraph_end: int = -1


class _State(StateBlock):
    """It has one token, which each rule overwrites: a long list's would fill the memory."""

    def push(self, ttype: str, tag: str, nesting: Literal[-1, 0, 1]) -> Token:
        self.level += nesting
        return self.tokens[0]


def read(review: Review) -> list[Block]:
    """Those that are not code. Raises TooIntricate."""
    reading = _Reading(review, budget=100_000 + 10 * len(review.text))
    state = _State(review.text, _PARSER, {"reading": reading}, [Token("", "", 0)])
    _PARSER.block.tokenize(state, 0, state.lineMax)
    for item in _SPACES_UNDER_EMPTY_ITEM.finditer("\n" + review.text):  # for GitHub's parser, they keep it open
        if not review.is_code(item.end() - 1):
            review.replace(item.end(), item.end() + len(item[1]), item[1].rstrip())
    return reading.blocks


def _first(state: StateBlock, line: int) -> int:
    return state.bMarks[line] + state.tShift[line]


def _line_start(state: StateBlock, line: int) -> int:
    return state.eMarks[line - 1] + 1 if line else 0


def _keep(state: StateBlock, kind: Literal["paragraph", "heading", "html"], first: int) -> None:
    start = _first(state, first)
    if state.level and (box := _CHECKBOX.match(state.src, start)):  # a task's paragraph begins after it
        start = box.end()
        if start == state.eMarks[first]:  # for GitHub's parser, the item would be empty
            state.env["reading"].review.replace(*box.span(1), "")
    text, lines = [state.src[start : state.eMarks[first]]], [0]
    for line in range(first + 1, state.line):
        at = _first(state, line)
        text.append(" " * (at - _line_start(state, line)) + state.src[at : state.eMarks[line]])
        lines.append(at - start)
    state.env["reading"].blocks.append(Block(kind, start, "\n".join(text), lines, state.level > 0))


def _blank_before(state: StateBlock, line: int) -> None:
    """After a blank line, no parser takes a line for more of a paragraph."""
    start = _line_start(state, line)
    marks = state.src[start : _first(state, line)]
    state.env["reading"].review.insert(start, marks[: len(marks) - len(marks.lstrip("> \t"))].rstrip() + "\n")


def _guard(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Sees the start of every block."""
    if state.level > MAX_DEPTH:
        raise TooIntricate
    return False


def _paragraph(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    rules_block.paragraph(state, first, end, silent)
    _keep(state, "paragraph", first)
    state.env["reading"].paragraph_end = state.line
    may_have_ended = False
    for line in range(first + 1, state.line):
        at, indent = _first(state, line), state.sCount[line] - state.blkIndent
        looks_like_block = BLOCK_START.match(state.src, at)
        if (indent < 0 and looks_like_block) or (may_have_ended and (looks_like_block or not 0 <= indent < 4)):
            _blank_before(state, line)
        may_have_ended = may_have_ended or bool(DIVIDER.match(state.src, at))
    return True


def _heading(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if (found := rules_block.heading(state, first, end, silent)) and not silent:
        _keep(state, "heading", first)
    return found


def _html(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if not state.src.startswith("<", at := _first(state, first)):
        return False
    if (found := rules_block.html_block(state, first, end, silent)) and not silent:
        _keep(state, "html", first)
        if odd := _ODD_SPACE_AFTER_TAG.match(state.src, at):  # which only markdown-it takes for space
            state.env["reading"].review.replace(at, odd.end(), odd[0].rstrip())
    return found


def _indented_code(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if found := rules_block.code(state, first, end, silent):
        reading = state.env["reading"]
        reading.review.code.append((state.bMarks[first], state.eMarks[state.line - 1]))
        if reading.paragraph_end == first:
            _blank_before(state, first)
    return found


def _fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if not (found := rules_block.fence(state, first, end, silent)) or silent:
        return found
    review, token = state.env["reading"].review, state.tokens[0]
    if len(token.markup) > MAX_FENCE:
        raise TooIntricate
    review.code.append((state.bMarks[first], state.eMarks[state.line - 1]))
    language = "".join(_LANGUAGE.findall(token.info)[:1])  # the rest of the line is never shown
    if drawings.is_hazardous(language.strip(), token.content):
        language = "text"
    if language.strip() != token.info.strip(" \t"):
        review.replace(_first(state, first) + len(token.markup), state.eMarks[first], language)
    content_lines = token.content.count("\n") + (token.content[-1:] not in ("", "\n"))
    if state.level == 0 and state.line - first - 1 == content_lines:  # one in a list or a quote ends with it
        review.insert(len(state.src), "\n" + token.markup)
    return True


def _quote(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if not (found := rules_block.blockquote(state, first, end, silent)) or silent:
        return found
    reading = state.env["reading"]
    if not state.isEmpty(state.line):  # markdown-it may have read on to the next blank line, and will again
        blank = state.src.find("\n\n", at := state.bMarks[state.line])
        reading.budget -= (len(state.src) if blank < 0 else blank) - at
        if reading.budget < 0:
            raise TooIntricate
    for line in range(first, state.line):
        at, start = _first(state, line), _line_start(state, line)
        if state.src.startswith(">", at) and state.is_code_block(line):  # only markdown-it goes on with the quote
            reading.review.insert(at, "\\")
        elif state.level and (prefix := _PREFIX.match(state.src, start)) and "\t" in prefix[0]:  # it miscounts these
            reading.review.replace(start, prefix.end(), prefix[0].expandtabs(4))
    return True


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": 2 * MAX_DEPTH}).disable(["reference", "lheading"])
    interrupts = ["paragraph", "blockquote"]
    parser.block.ruler.at("code", _indented_code)
    parser.block.ruler.at("fence", _fence, {"alt": [*interrupts, "list"]})
    parser.block.ruler.at("blockquote", _quote, {"alt": [*interrupts, "list"]})
    parser.block.ruler.at("html_block", _html, {"alt": interrupts})
    parser.block.ruler.at("heading", _heading, {"alt": interrupts})
    parser.block.ruler.at("paragraph", _paragraph)
    parser.block.ruler.before("code", "guard", _guard)
    return parser


_PARSER = _parser()

"""What GitHub finds inside a paragraph before it reads the words: definitions, footnotes and tables."""

import re
from dataclasses import dataclass, field

from sandboxd.outputs.sanitise.blocks import BLOCK_START, DIVIDER, FOOTNOTE, Block
from sandboxd.outputs.sanitise.review import Review
from sandboxd.outputs.sanitise.tags import TAG

PIPE = re.compile(r"(?<!\\)\|")
# GitHub's parser takes a second word for a title only in quotes or brackets.
MAY_DEFINE = re.compile(r"""\[(?:[^\[\]\\]|\\.)*+\]:(?![ \t]*+[^\s<]\S*+[ \t]++[^\s"'(])""", re.ASCII | re.DOTALL)
_IN_LABEL = r"[^\[\]\\`<|\n]"
_DEFINITION = re.compile(
    rf"\[((?:{_IN_LABEL}|`{_IN_LABEL}++`(?!`)){{1,200}}+)\]:"  # a code span must end where it would in prose
    r"""[ \t]*+(<[^\s<>`\\\[\]|]++>|[^\s<>`\\\[\]|]++)"""
    r"""([ \t]++(?:"[^"\n]*+"|'[^'\n]*+'|\([^()\n]*+\)))?[ \t]*+$(?!\n *["'(])""",
    re.ASCII | re.MULTILINE,
)
_PLAIN_FOOTNOTE = re.compile(r"\[(\^[\w-]{1,100})\]: {0,3}(?=[^\s=_*|:-]|[*_]{1,2}\w)")
_INDENTED_BLOCK = re.compile(r"(?<= )(?:<|\[\^|[*_][*_ \t]*+$)", re.MULTILINE)  # only inside a footnote is it one
_INDENTED = re.compile(r"(?:[ \t]*+\n)*+(?: {4}| {0,3}\t)")


@dataclass
class Layout:
    is_divided: bool = False  # some of its lines are read apart from the others
    table: int | None = None  # where one may begin
    footnotes: int | None = None  # where the first begins
    holds_blocks: bool = False  # or HTML: a footnote might
    labels: set[int] = field(default_factory=set)  # where a label is defined, not used
    extra_bars: list[int] = field(default_factory=list)  # GitHub drops the cells beyond a table's last column


@dataclass
class Definition:
    label: str
    removal: tuple[int, int, str]


def label_of(text: str) -> str:
    return " ".join(text.split()).casefold()


def lay_out(review: Review, block: Block, definitions: list[Definition]) -> Layout:
    layout, text = Layout(), block.text
    may_define, columns, previous = True, 0, 0
    for at in block.lines:
        if FOOTNOTE.match(text, at):
            _footnote(review, block, at, layout, definitions)
            may_define = False
        elif may_define and MAY_DEFINE.match(text, at):
            layout.labels.add(at)
            may_define = _definition(review, block, at, definitions)
        elif at and (divider := DIVIDER.match(text, at)):
            layout.is_divided = may_define = True
            if not columns and divider[0].strip("-= \t"):
                layout.table = previous if layout.table is None else layout.table
                width = len(_bars(text, at)) + 1
                columns = width if width == len(_bars(text, previous)) + 1 else 0
        else:
            may_define = False
        if columns:
            layout.extra_bars += _bars(text, at)[columns - 1 :]
        previous = at
    return layout


def drop_unused(review: Review, definitions: list[Definition]) -> None:
    """Of two with one label, the second is unused."""
    for definition in definitions:
        if definition.label not in review.used_labels:
            review.replace(*definition.removal)
        review.used_labels.discard(definition.label)


def _bars(text: str, start: int) -> list[int]:
    """Those between a row's cells."""
    end = text.find("\n", start)
    row = text[start : len(text) if end < 0 else end].rstrip(" \t")
    return [start + bar.start() for bar in PIPE.finditer(row, 1, len(row) - 1)]


def _definition(review: Review, block: Block, at: int, definitions: list[Definition]) -> bool:
    if not (found := _DEFINITION.match(block.text, at)):
        review.insert(block.start + at, "\\")
        return False
    removal = (block.start + at, end := block.start + found.end(), "")
    if not review.rules.may_link(found[2].strip("<>")):
        review.replace(*removal)
        return True
    definitions.append(Definition(label_of(found[1]), removal))
    if found[3]:
        review.replace(block.start + found.start(3), end, "")
    elif found.end() == len(block.text) and re.match(r"\n[> \t]*---", review.text[end : end + 200]):
        review.insert(end, "\n")  # under a definition, GitHub takes a rule for text
    return True


def _footnote(review: Review, block: Block, at: int, layout: Layout, definitions: list[Definition]) -> None:
    """markdown-it knows no footnotes, so only one that holds plain text and no other block may stay."""
    escape = (block.start + at, block.start + at, "\\")
    found = _PLAIN_FOOTNOTE.match(block.text, at)
    if layout.footnotes is None:
        layout.footnotes, layout.holds_blocks = at, _holds_blocks(review, block, at)
    if (
        not found
        or block.is_nested
        or any(start.match(block.text, found.end()) for start in (BLOCK_START, FOOTNOTE, MAY_DEFINE))
        or layout.holds_blocks
    ):
        review.replace(*escape)
        return
    definitions.append(Definition(label_of(found[1]), escape))
    layout.is_divided = True
    layout.labels.add(at)


def _holds_blocks(review: Review, block: Block, at: int) -> bool:
    later = (line for line in block.lines if line > at)
    return bool(_INDENTED.match(review.text, block.start + len(block.text)) or TAG.search(block.text, at)) or any(
        start.match(block.text, line) for line in later for start in (BLOCK_START, DIVIDER, _INDENTED_BLOCK)
    )

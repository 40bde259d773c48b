"""Takes out of people's text what a person who read it on GitHub did not see."""

import re
from collections import defaultdict, deque

from markdown_it import MarkdownIt

MAX_PARSED_CHARACTERS = 1 << 17  # twice GitHub's limit on a body; in a longer text, nothing counts as code

_BLOCKS = MarkdownIt("commonmark").disable(["inline", "reference"])
_COMMENT = re.compile(r"<!--(?:-?>|.*?(?:-->|\Z))", re.DOTALL)
_INLINE_MARK = re.compile(r"\\[\\`]|`+|<!--|<[A-Za-z][^<>]*>")
_UNSEEN = (
    "\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff"
)
_TAGS = "|".join("".join(chr(0xE0000 + ord(c)) for c in f"gb{land}\x7f") for land in ("eng", "sct", "wls"))
# Emoji and many scripts need a joiner, a selector or a direction mark after a character. None needs a run of them.
_NEEDED = (
    f"(?<=[^\0-\x7f{_UNSEEN}])(?:\ufe0f\u200d|[\u061c\u180b-\u180f\u200c-\u200f\ufe00-\ufe0f\U000e0100-\U000e01ef])"
    f"|(?<=[0-9#*])\ufe0f(?=\u20e3)|(?<=\U0001f3f4)(?:{_TAGS})"
)
_ANY_UNSEEN = re.compile(f"[{_UNSEEN}]")
_NEEDED_OR_UNSEEN = re.compile(f"({_NEEDED})|[{_UNSEEN}]")
_USUAL = bytes([*b"\t\n", *range(0x20, 0x7F)])


def is_plain(text: str) -> bool:
    """Every character shows, but for tabs and newlines. The usual ones are dropped first, which is far faster."""
    rest = text.encode(errors="surrogatepass").translate(None, _USUAL).decode(errors="surrogatepass")
    return rest.isprintable() and not _ANY_UNSEEN.search(rest)


def clean(text: str) -> str:
    # Comments first: without its invisible characters, a line could become a fence that GitHub did not see.
    if "<!--" in text:
        text = _without_comments(text) if len(text) <= MAX_PARSED_CHARACTERS else _COMMENT.sub("", text)
    return _NEEDED_OR_UNSEEN.sub(r"\1", text) if _ANY_UNSEEN.search(text) else text


def _without_comments(text: str) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|\Z)", text)
    pieces, done = [], 0
    for block in _BLOCKS.parse(text):
        if block.map and block.type in ("fence", "code_block", "inline"):
            start, end = block.map
            pieces.append(_COMMENT.sub("", "".join(lines[done:start])))
            source = "".join(lines[start:end])
            pieces.append(_outside_code_spans(source) if block.type == "inline" else source)
            done = end
    return "".join([*pieces, _COMMENT.sub("", "".join(lines[done:]))])


def _outside_code_spans(text: str) -> str:
    ticks: defaultdict[str, deque[int]] = defaultdict(deque)
    for run in re.finditer("`+", text):
        ticks[run[0]].append(run.start())
    pieces, done, at, last_close = [], 0, 0, text.rfind("-->")
    while mark := _INLINE_MARK.search(text, at):
        at = mark.end()
        if mark[0] == "<!--" and mark.start() < last_close:  # one that is never closed shows as text
            pieces.append(text[done : mark.start()])
            done = at = text.index("-->", mark.start() + 2) + 3
        elif closers := ticks.get(mark[0]):
            while closers and closers[0] < at:
                closers.popleft()
            if closers:
                span, end = text[at : closers[0]], closers[0] + len(mark[0])
                # In a table, these end the cell and the span with it.
                at = at if "|" in span or "\n" in span else end
    return "".join([*pieces, text[done:]])

"""From what a person wrote to one line of their own words."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator

from markdown_it import MarkdownIt

from sandboxd.outputs.gates.shapes import find_shape
from sandboxd.outputs.sanitise.characters import visible
from sandboxd.store.feedback_types import MAX_LESSON

MAX_READ = 20_000  # characters of a reply
MIN_LETTERS = 12  # fewer, as in "LGTM, thanks", teach nothing
COPIED_LETTERS = 24  # in a row, that someone else wrote first
_FOLDED = re.compile(r"(?is)<(blockquote|details|pre|q)\b.*(?:</\1\s*>)|<(?:blockquote|details|pre|q)\b.*")
_MAIL_HISTORY = re.compile(r"(?ms)^(?:On [^\n]{1,200}\s?[^\n]{0,200}wrote:|-+ ?Original Message ?-+|_{20,}|From: ).*")
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_QUOTED = re.compile(r'["\u201c`]([^"\u201d`]*)["\u201d`]')
_MARKUP = re.compile(r"""(?s)<!--.*?(?:-->|\Z)|<(?:[^>"']|"[^"]*"?|'[^']*'?)*+>?""")
_TAG = re.compile(r"<(?=\s*/|[A-Za-z!?|])")


def plain(text: str) -> str:
    """One visible line, in which no tag can end the prompt's section."""
    return _TAG.sub("\u2039", " ".join(visible(text).split()))


def holds_a_secret(text: str) -> bool:
    return find_shape(text.encode(errors="replace")) is not None


def letters(text: str) -> str:
    """What is left to compare when case, spacing and markup differ."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def comparable(markdown: str) -> str:
    """Its letters as typed, and as a page shows them, which is what a reader would copy."""
    return f"{letters(markdown)} {letters(html.unescape(_MARKUP.sub('', MarkdownIt().render(markdown))))}"


def own_words(markdown: str, others: Iterable[str] = (), shortest: int = MIN_LETTERS) -> str:
    """Without what it quotes, or repeats from `others`, which are `comparable`. Empty if too little is left."""
    theirs, kept = " ".join(others), ""
    sentences = [plain(each) for each in _SENTENCE_END.split("\n".join(_prose(markdown[:MAX_READ])))]
    whole, end = "".join(map(letters, sentences)), 0
    for sentence in sentences:
        start, end = end, end + len(letters(sentence))
        if len(kept) > MAX_LESSON:
            break
        if not (holds_a_secret(sentence) or any(each in theirs for each in _pieces(sentence, whole, start, end))):
            kept = plain(f"{kept} {sentence}")
    if len(letters(kept)) < shortest or kept.startswith("/"):  # a command for some bot
        return ""
    return kept if len(kept) <= MAX_LESSON else kept[: MAX_LESSON - 1] + "…"


def _pieces(sentence: str, whole: str, start: int, end: int) -> Iterator[str]:
    """Any of these shows that it was copied. Its letters are whole[start:end]."""
    # A short one is taken with its neighbours, or a text of short sentences would pass.
    size = min(max(end - start, MIN_LETTERS), COPIED_LETTERS)
    first, last = sorted((start, min(end, start + 2 * MAX_LESSON) - size))
    pieces = [whole[each : each + size] for each in range(max(0, first), last + 1)] if end > start else []
    # Between quotation marks less is enough, but not the mere name of a function or a label.
    pieces += [letters(each) for each in _QUOTED.findall(sentence[: 2 * MAX_LESSON]) if len(each.split()) > 2]
    return (each for each in pieces if len(each) >= MIN_LETTERS)


def _prose(markdown: str) -> Iterator[str]:
    """Its paragraphs, but for quotations, code blocks, HTML, images and where links lead."""
    depth = 0
    for block in MarkdownIt().parse(_FOLDED.sub("", _MAIL_HISTORY.sub("", visible(markdown)))):
        depth += block.nesting if block.tag == "blockquote" else 0
        if block.type == "inline" and not depth:
            forms = {"text": "{}", "code_inline": "`{}`", "softbreak": " ", "hardbreak": " "}
            yield "".join(forms.get(each.type, "").format(each.content) for each in block.children or ())

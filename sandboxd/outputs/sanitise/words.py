"""Words on which GitHub acts: mentions, references to issues, and closing keywords."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain

from sandboxd.outputs.sanitise.review import Review
from sandboxd.outputs.sanitise.rules import ISSUE_URL, REPOSITORY

_FLAGS = re.ASCII | re.IGNORECASE
_MARKUP = r"(?:[*_~\\\[\]]|</?[a-z][^<>]*+>)*+"  # what may part a word in the source, and not on the page
_NUMBER = rf"(?:\\?#{_MARKUP}(?:\d++|aw\\?_\w*+)|gh{_MARKUP}-{_MARKUP}\d++)"
_ANCHOR = r"""<a\s[^<>]{0,300}?href\s*+=\s*+["']?"""
_KEYWORDS = "closes closed close fixes fixed fix resolves resolved resolve".split()
_CLOSING = re.compile(
    r"(?-i:[cfrCFR])(?<![a-z0-9].)"  # `re` skips quickly to a set that heeds case
    rf"(?:{'|'.join(_MARKUP.join([f'(?<={word[0]})', *word[1:]]) for word in _KEYWORDS)})"
    rf"(?=(?:(?u:\s)|[:*_~\\\[\]>]|<(?=https?:)|(?!{_ANCHOR}{ISSUE_URL})</?[a-z][^<>]*+>|&#?\w++;)*+"
    rf"(?:{_NUMBER}|{REPOSITORY}(?<!\\)\\?{_MARKUP}{_NUMBER}|{REPOSITORY}{_NUMBER}"
    rf"|(?:{_ANCHOR}|[^\[\]\n]{{0,200}}+\]\(<?)?{ISSUE_URL})"
    r"|[\s:*_~]*+(?P<label>\[))",
    _FLAGS,
)
_ISSUE_DEFINITION = re.compile(rf"\]:[ \t]*+<?{ISSUE_URL}", _FLAGS)
_AFTER_AT = re.compile(rf"{_MARKUP}(?:[a-z0-9]|#aw_)", _FLAGS)  # a temporary id may become `owner/name#1`
_NAME = re.compile(r"@([a-z0-9](?:[\w-]*[a-z0-9])?(?:/[a-z0-9](?:[\w-]*[a-z0-9])?)?)(-*+)", _FLAGS)
_NAME_GOES_ON = re.compile(rf"{_MARKUP}(?:[a-z0-9@-]|/{_MARKUP}\w)", _FLAGS)
_REFERENCE = re.compile(_NUMBER, _FLAGS)
_ENDS_IN_NUMBER = re.compile(rf"{_NUMBER}\Z", _FLAGS)  # once it is a link, what follows starts a word
_BEFORE_NUMBER = re.compile(r"[\w.\\-]*+(?:/[\w.\\-]+)?", re.ASCII)  # matched backwards
_WIDE = {ord(sign): ord(sign) + 0xFEE0 for sign in "@#/-\\"}


def widened(sign: str) -> str:
    """Its full-width form, which reads the same and does nothing: for where there are no code spans."""
    return sign.translate(_WIDE)


def is_forbidden_mention(review: Review, text: str, at: int) -> bool:
    """Of the `@` at `at`. It counts those that it lets be."""
    before = text[at - 1 : at]
    is_in_word = before.isascii() and before.isalnum() and not _ENDS_IN_NUMBER.search(text, max(at - 30, 0), at)
    if is_in_word or not _AFTER_AT.match(text, at + 1):
        return False
    name = _NAME.match(text, at)
    if not name or name[2] or name[1].lower() not in review.rules.mentions or _NAME_GOES_ON.match(text, name.end()):
        return True
    review.mentions += 1
    return review.mentions > review.rules.max_mentions


def forbidden_reference(review: Review, text: str, at: int) -> tuple[int, int] | None:
    """The extent of the reference whose `#` or `GH` is at `at`."""
    if review.rules.references is None or not (number := _REFERENCE.match(text, at)):
        return None
    found = _BEFORE_NUMBER.match(text[max(at - 200, 0) : at][::-1])
    before = found[0][::-1] if found and text[at] == "#" else ""
    repository = before.replace("\\", "").lstrip("_") if "/" in before else None
    return None if review.rules.may_refer(repository) else (at - len(before), number.end())


def part_closing_keywords(review: Review, text: str, code_blocks: Sequence[tuple[int, int]] = ()) -> None:
    """`Fixes issue #1` still links to the issue, and no longer closes it."""
    allowed = review.rules.closing_keywords
    bounds = [0, *chain(*code_blocks), len(text)]
    keywords = [*chain(*map(partial(_CLOSING.finditer, text), bounds[::2], bounds[1::2]))]
    labels_lead_to_issues = keywords and _ISSUE_DEFINITION.search(text)
    for keyword in keywords:
        if not review.is_code(keyword.start()) and (labels_lead_to_issues or not keyword["label"]):
            allowed -= 1
            if allowed < 0:
                review.insert(keyword.end(), " issue")

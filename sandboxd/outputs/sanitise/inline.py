"""Reads one block's words from left to right, as GitHub's parser does, in linear time.

Only a code span, and a URL that is certain to become a link, go unread. Whatever is in doubt is read as prose too.
"""

import html
import re
from bisect import bisect_left
from collections import defaultdict
from urllib.parse import quote

from sandboxd.outputs.sanitise import tags, words
from sandboxd.outputs.sanitise.blocks import Block
from sandboxd.outputs.sanitise.characters import is_visible
from sandboxd.outputs.sanitise.drawings import MATH_HAZARD
from sandboxd.outputs.sanitise.paragraphs import PIPE, Layout, label_of
from sandboxd.outputs.sanitise.review import Review
from sandboxd.outputs.sanitise.rules import redacted

MAX_TICKS = 80  # GitHub's parser sees no span in a longer run
TRAILING = "?!.,:*_~'\";"

_URL = re.compile(r"(?:[^\s<>`\\\[\]|()&]++|&(?!#|\w++;)|\([^\s<>`\\\[\]|()&]*+\))*+", re.ASCII)
# `re` skips quickly to a pattern that starts with a set of characters.
_MARK = re.compile(r"[\\`<&\[\]@#:wWgG](?:(?<![:wWgG])|(?<=:)//|(?<=[wW])[wW][wW]\.|(?<=[gG])[hH](?=[-\\*_~<]))")
_TICKS = re.compile("`+")
_ENTITY = re.compile(r"&(?:#[0-9]{1,8}|#[xX][0-9a-fA-F]{1,8}|[A-Za-z][A-Za-z0-9]{0,31}|#(?=[0-9xX]))(;?)")
_AUTOLINK = re.compile(r"<([a-z][a-z0-9+.-]{1,31}:[^\s<>]*+)>", re.ASCII | re.I)
_MAY_BE_TAG = re.compile(r"<(?:[A-Za-z/!?]|[^\s<>@]*+@)", re.ASCII)
_DESTINATION = re.compile(
    r"""\]\(\s*+(<[^<>\n]*+>|(?!<)(?:[^\s()]|\([^\s()]*+\))*+)"""
    r"""(\s++(?:"[^"]{0,999}+"|'[^']{0,999}+'|\([^()]*+\)))?\s*+\)""",
    re.ASCII,
)
_NO_DESTINATION = re.compile(r"""\]\([^\s()<\\|]++ ++[^\s"'()]""", re.ASCII)
_UNSAFE_IN_DESTINATION = re.compile(r"[ <>`\\\[\]|\t]")
_ODD_FOOTNOTE = re.compile(r"\[(?:\\\^|\^[^\]\[`<\\&]*+[\[`<\\&])")  # GitHub shows its source, code spans undone
_OTHER_LABEL = re.compile(r"\]\[[^\]^]")
_ORIGIN = re.compile(r"(?:\w+://)?(?:\[[0-9a-f:.]+\]|(?:\.?[a-z0-9-]++)*+)(?::[0-9]++)?", re.ASCII | re.I)
_AFTER_ORIGIN = re.compile(rf"[/?#]|[{TRAILING})]{{0,20}}+(?:[\s<]|\Z)", re.ASCII)
_ORIGIN_GOES_ON = re.compile(r"[.:_-]*+(?u:\w)|[^\s/<@]{0,300}+@", re.ASCII)
_RUN = re.compile(r"[^\s<]*+", re.ASCII)
_MAIL_DOMAIN = re.compile(r"@(?=[\w\\-]*+\.)[\w.\\-]*+", re.ASCII)
_MAILBOX = re.compile(r"[\w.+-]*+", re.ASCII)
_HANDLE = re.compile(r"@(?:[\w@./\\-]{0,200}[a-zA-Z0-9])?", re.ASCII)
COMMAND = re.compile(r"/[A-Za-z][\w-]*+(?![/\w]|\.\w)")


class Inline:
    def __init__(self, review: Review, block: Block, layout: Layout, is_title: bool = False) -> None:
        self._review, self._block, self._layout, self._is_title = review, block, layout, is_title
        self._text, self._is_html = block.text, block.kind == "html"
        self._table = len(block.text) + 1 if layout.table is None else layout.table
        self._floor = 0 if layout.table is None else len(review.open_tags)
        self._last_close = block.text.rfind("-->")
        self._last_angle = block.text.rfind(">")
        self._math = range(block.text.find("$"), block.text.rfind("$"))  # any formula lies in it
        self._runs: defaultdict[int, list[int]] | None = None
        self._lone_ticks: list[tuple[int, int]] = []
        self._brackets: list[int] = []  # at least those that GitHub's parser holds open
        self._images = 0  # among them; a tag in an image's text is no tag
        self._opener: int | None = None  # the last, if it is certain to be open
        self._link_end = 0  # a bare URL may swallow all before this, backticks and backslashes too
        self._run_end = 0  # so that no run of URLs is searched twice
        self._defused = 0  # where the last code span of our own ends
        self._taken = 0  # all before this is code, or has been edited

    def read(self) -> None:
        text, at, edits = self._text, 0, len(self._review.edits)
        commands = [line for line in self._block.lines if text.startswith("/", line)][::-1]
        while True:
            mark = _MARK.search(text, at)
            while commands and (not mark or commands[-1] < mark.start()):
                if (line := commands.pop()) >= at and (command := COMMAND.match(text, line)):
                    self._defuse(line, command.end(), line)
            if not mark:
                break
            at = _READERS[mark[0][0]](self, mark.start())
        # GitHub's parser can miss the spans that follow a backtick with no partner.
        if self._lone_ticks and (len(self._review.edits) > edits or "`" in text[self._lone_ticks[0][1] :]):
            for start, end in self._lone_ticks:
                self._replace(start, end, "\\`" * (end - start))

    def _replace(self, start: int, end: int, new: str) -> int:
        self._review.replace(self._block.start + start, self._block.start + end, new)
        self._taken = end
        return end

    def _defuse(self, start: int, end: int, sign: int) -> int:
        """Makes code of it or, where nothing is code, widens its sign."""
        text = self._text
        if self._is_html:
            return self._replace(sign, sign + 1, words.widened(text[sign]))
        start = max(start, self._taken)
        joins = start < self._link_end or (start and (text[start - 1] in "`\\" or start == self._defused))
        self._defused = end
        word = text[start:end].replace("\\", "")
        return self._replace(start, end, f"{' ' if joins else ''}`{word}`{' ' * text.startswith('`', end)}")

    def _redact(self, start: int, end: int, url: str) -> int:
        return self._replace(start, end, " " * (self._text[start - 1 : start] == "]") + redacted(url))

    def _backslash(self, at: int) -> int:
        following = self._text[at + 1 : at + 2]
        if at in self._math and MATH_HAZARD.match(self._text, at + (following == "\\")):
            return self._replace(at, at + 1 + (following == "\\"), words.widened("\\"))
        if self._is_html or not following or following not in "\\`<&[]":
            if following == "/" and self._text[at - 1 : at] in " \n" and COMMAND.match(self._text, at + 1):
                return self._replace(at, at + 1, "")
            return at + 1
        if at < self._link_end and following in "`<&":
            self._replace(at, at, " ")
        return at + 2

    def _ticks(self, at: int) -> int:
        if self._is_html:
            return at + 1
        text = self._text
        if self._runs is None:
            self._runs = defaultdict(list)
            for run in _TICKS.finditer(text):
                self._runs[len(run[0])].append(run.start())
        if at < self._link_end:
            self._replace(at, at, " ")
            self._link_end = 0
        opened = _end(_TICKS, text, at)
        closers = self._runs[opened - at]
        index = bisect_left(closers, opened)
        if index == len(closers):
            self._lone_ticks.append((at, opened))
            return opened
        end = closers[index] + opened - at
        if opened - at > MAX_TICKS or (self._layout.is_divided and text.find("\n", at, end) >= 0):
            return self._replace(at, opened, "\\`" * (opened - at))
        for pipe in PIPE.finditer(text, at, end) if at >= self._table else ():  # it would end the cell
            self._replace(pipe.start(), pipe.start(), "\\")
        for hazard in MATH_HAZARD.finditer(text, at, end) if text[at - 1 : at] == "$" else ():
            self._replace(*hazard.span(), words.widened("\\"))
        self._review.code.append((self._block.start + at, self._block.start + end))
        self._taken = end
        return end

    def _angle(self, at: int) -> int:
        text, review = self._text, self._review
        if text.startswith("<!--", at) and at + 2 <= self._last_close:
            return self._replace(at, text.index("-->", at + 2) + 3, "")
        if link := _AUTOLINK.match(text, at):
            if not review.rules.may_link(link[1]):
                return self._redact(at, link.end(), link[1])
            if self._is_html or _UNSAFE_IN_DESTINATION.search(link[1]):
                return self._replace(at, link.end(), _encoded(link[1]) + " ")
            return link.end()
        tag = tags.TAG.match(text, at)
        if tag and self._is_title:
            return self._defuse(at, tag.end(), at)
        if tag and (new := tags.rewritten(tag, review.rules)) is not None:
            new = tags.balanced(review, tag, len(review.open_tags) if self._images else self._floor) or new
            return tag.end() if new == tag[0] else self._replace(at, tag.end(), new)
        is_comparison = not self._is_html and at > self._last_angle and text[at - 1 : at].isalnum()
        if _MAY_BE_TAG.match(text, at) and not (is_comparison and text[at + 1].isalnum()):
            return self._defuse(at, at + 1, at) if self._is_title else self._replace(at, at + 1, "&lt;")
        return at + 1

    def _entity(self, at: int) -> int:
        """One that could spell part of a name or a URL is decoded, for the next reading to judge."""
        if not (entity := _ENTITY.match(self._text, at)) or (meant := html.unescape(entity[0])) == entity[0]:
            return at + 1
        if not entity[1]:  # which only a browser decodes
            return self._replace(at, at + 1, "&amp;") if self._is_html else at + 1
        if not meant or not is_visible(meant):
            return self._replace(at, entity.end(), " " * meant.isspace())
        if meant.isascii() and (meant.isalnum() or meant in "@#/:._+-^$\\"):
            return self._replace(at, entity.end(), meant.replace("\\", "\\\\"))
        return entity.end()

    def _open_bracket(self, at: int) -> int:
        if not self._is_html and _ODD_FOOTNOTE.match(self._text, at):
            return self._replace(at, at + 1, "\\[")
        self._brackets.append(at)
        self._images += self._is_image(at)
        self._opener = at if at >= self._link_end and not self._is_html else None
        return at + 1

    def _is_image(self, opener: int | None) -> bool:
        return opener is not None and not self._is_html and self._text[opener - 1 : opener] == "!"

    def _is_in_link_text(self, at: int) -> bool:
        if self._opener is not None and self._layout.is_divided:
            between = self._text[self._opener : at]
            if len(between) > 999 or "\n" in between or "|" in between:
                self._opener = None
        return self._opener is not None

    def _close_bracket(self, at: int) -> int:
        text, is_certain = self._text, self._is_in_link_text(at)
        opener, self._opener = self._brackets.pop() if self._brackets else None, None
        self._images -= self._is_image(opener)
        if not text.startswith("](", at):
            if opener is not None and is_certain:
                self._use_label(opener, at)
            return at + 1
        if not (link := _DESTINATION.match(text, at)):
            return at + 1 if _NO_DESTINATION.match(text, at) else self._replace(at, at + 1, "] ")
        url = link[1][1:-1] if link[1].startswith("<") else link[1]
        if not self._review.rules.may_link(url):
            if opener is None:
                return self._replace(at, link.end(), "] " + redacted(url))
            self._replace(opener - self._is_image(opener), opener + 1, "")
            return self._replace(at, link.end(), " " + redacted(url))
        if link[2] or "\n" in link[0] or _UNSAFE_IN_DESTINATION.search(link[1]):
            return self._replace(at, link.end(), f"]({_encoded(url)})")
        return link.end() if is_certain else at + 1

    def _use_label(self, opener: int, at: int) -> None:
        label, layout = self._text[opener + 1 : at], self._layout
        if opener in layout.labels or _OTHER_LABEL.match(self._text, at):
            return
        in_footnote = layout.footnotes is not None and at > layout.footnotes
        if not label.startswith("^") or not (self._brackets or in_footnote):
            self._review.used_labels.add(label_of(label))

    def _scheme(self, at: int) -> int:
        before = self._text[max(at - 5, 0) : at].lower()
        scheme = next((name for name in ("https", "http", "ftp") if before.endswith(name)), None)
        is_bare = _end(_RUN, self._text[at : at + 4], 0) == 3
        return self._url(at - len(scheme), "") if scheme and not is_bare else at + 3

    def _www(self, at: int) -> int:
        before = self._text[at - 1 : at]
        if before.isascii() and (before.isalnum() or before in ("/", ".", "-")):
            return at + 4
        if not self._text[at + 4 : at + 5].isalnum():
            return self._replace(at + 3, at + 4, "\\.")
        return self._url(at, "http://")

    def _url(self, at: int, implied: str) -> int:
        text, origin_end = self._text, _end(_ORIGIN, self._text, at)
        ends_well = _AFTER_ORIGIN.match(text, origin_end)
        in_link_text = self._is_in_link_text(at)
        goes_on = not ends_well and _ORIGIN_GOES_ON.match(text, origin_end)
        if goes_on or not self._review.rules.may_link(implied + text[at:origin_end]):
            return self._redact_url(at, origin_end)
        if self._review.rules.refers_elsewhere(text[at : at + 500]):
            return self._redact_url(at, origin_end)
        if not ends_well and not (in_link_text and text.startswith("]", origin_end)):
            return self._replace(origin_end, origin_end, " ")  # or what follows would be part of the host
        before, is_first = text[at - 1 : at], at >= self._link_end
        if is_first and not in_link_text:  # GitHub links no bare URL between brackets
            self._link_end = self._run_end = _end(_RUN, text, max(at, self._run_end))
        starts_well = before in " \t\n*_~(" if implied else not (before.isascii() and before.isalpha())
        is_certain = is_first and starts_well and not (self._brackets or self._is_html or "[" in text[at:origin_end])
        return _end(_URL, text, origin_end) if is_certain else origin_end

    def _redact_url(self, at: int, origin_end: int) -> int:
        url = self._text[at : _end(_URL, self._text, origin_end)].rstrip(TRAILING)
        return self._redact(at, at + len(url), url)

    def _at_sign(self, at: int) -> int:
        text = self._text
        start = at - (text[at - 1 : at] == "\\" and text[at - 2 : at - 1] != "\\")
        mailbox = _end(_MAILBOX, text[max(start - 64, 0) : start][::-1], 0)
        domain = _MAIL_DOMAIN.match(text, at)
        # GitHub's parser credits one domain's dot to the next, as in `a@b.1@c`.
        if mailbox and domain and re.search(r"\.[\w\\-]*[A-Za-z@]", text[at : domain.end() + 1]):
            return self._defuse(start - mailbox, at + len(domain[0].rstrip("._-\\")), at)
        if words.is_forbidden_mention(self._review, text, at):
            return self._defuse(start, _end(_HANDLE, text, at), at)
        return at + 1

    def _reference(self, at: int) -> int:
        if not (extent := words.forbidden_reference(self._review, self._text, at)):
            return at + 1
        return self._defuse(*extent, at if self._text[at] == "#" else self._text.index("-", at))


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _encoded(url: str) -> str:
    return _UNSAFE_IN_DESTINATION.sub(lambda found: quote(found[0]), re.sub(r"\\([_*~])", r"\1", url))


_READERS = {
    "\\": Inline._backslash,
    "`": Inline._ticks,
    "<": Inline._angle,
    "&": Inline._entity,
    "[": Inline._open_bracket,
    "]": Inline._close_bracket,
    "@": Inline._at_sign,
    ":": Inline._scheme,
    **dict.fromkeys("wW", Inline._www),
    **dict.fromkeys("#gG", Inline._reference),
}

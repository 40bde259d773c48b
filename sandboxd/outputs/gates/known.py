"""Finds the secrets whose values are known, however they are spelled."""

import bisect
import itertools
import re
import string
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from firewall import canaries, masking
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.templates import with_its_parts as with_its_parts

_PLACEHOLDERS = ("sandboxdplaceholder0", "sandboxd-placeholder-")
_MIN_FOLDED = 12  # a shorter spelling could turn up by chance once it is folded
_PUNCTUATION = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}\n".encode()))
_ESCAPED_BREAK = re.compile(rb"%0[Aa]|\\[nr]")


def _fold(data: bytes) -> bytes:
    """Letters, digits and line breaks. So base64's two alphabets, `4A:4B` and `4a4b`, and UTF-16 need no spellings."""
    return data.translate(None, _PUNCTUATION).lower()


def _views(data: bytes) -> list[tuple[bool, bytes]]:
    """Each has the lines of `data`, and says whether it is folded."""
    texts = dict.fromkeys([data, unquote_to_bytes(_ESCAPED_BREAK.sub(b"", data))])
    return [view for text in texts for view in ((False, text.replace(b"\r", b"")), (True, _fold(text)))]


class Known:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._sought: dict[bool, dict[bytes, str]] = {False: {}, True: {}}  # by whether they are folded
        for secret in secrets:
            for part in with_its_parts(secret.encode(errors="replace").decode().strip()):
                if len(part) >= MIN_SECRET_LENGTH:
                    self._seek(part, "one of this run's secrets or decoys")
        for text in _PLACEHOLDERS:
            # Folded, the plain text would be found in a sentence about placeholders.
            self._seek(text, "a placeholder for one of this run's credentials", exact=(text, text.upper()))

    def _seek(self, value: str, kind: str, exact: Iterable[str] = ()) -> None:
        for form in {*masking.spellings(value), *canaries.spellings(value)}:
            is_folded = len(_fold(form)) >= _MIN_FOLDED and form.decode() not in exact
            self._sought[is_folded][(_fold(form) if is_folded else form).translate(None, b"\r\n")] = kind

    def find(self, data: bytes, old: bytes | None) -> tuple[str, int] | None:
        """The kind and the line of one that `data` holds more often than `old`."""
        for is_folded, view in _views(data):
            joined = view.replace(b"\n", b"")
            for form, kind in self._sought[is_folded].items():
                if (at := joined.find(form)) >= 0 and joined.count(form) > _count(form, old or b""):
                    ends = list(itertools.accumulate(map(len, view.split(b"\n"))))
                    return kind, bisect.bisect_right(ends, at) + 1
        return None


def _count(form: bytes, data: bytes) -> int:
    return max(view.replace(b"\n", b"").count(form) for _, view in _views(data))

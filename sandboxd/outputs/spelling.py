"""Makes visible what a terminal would obey, or a browser would hide or reorder."""

import re

_BEYOND_ASCII = re.compile(r"[^\t\n -~]")
# Python counts these as printable, and nothing is drawn for them.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def spelled_out(text: str) -> str:
    return _BEYOND_ASCII.sub(lambda found: _shown(found[0]), text)


def _shown(char: str) -> str:
    return char if char.isprintable() and not _BLANK.match(char) else ascii(char)[1:-1]

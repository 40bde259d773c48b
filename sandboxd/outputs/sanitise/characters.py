"""What holds for all text, code included."""

import re

from proxy.mcp.github.prose import clean, is_plain

_ANSI = re.compile(r"\x1b\[[0-?]*+[ -/]*+[@-~]")
_MARKER = re.compile(r"<!--\s*+(?=gh-aw|sandboxd)", re.IGNORECASE)


def visible(text: str) -> str:
    """With no hidden character, and one kind of line end."""
    if is_plain(text):
        return text
    text = _ANSI.sub("", text.encode(errors="ignore").decode())  # a lone surrogate has no encoding
    for line_end in ("\r\n", "\r", "\u2028", "\u2029"):
        text = text.replace(line_end, "\n")
    return "<!--".join(map(clean, text.split("<!--")))  # which comments are code is decided later


def without_markers(text: str) -> str:
    """Our markers are looked for in the source, where code would not set a forged one apart."""
    return _MARKER.sub(r"\g<0>quoted: ", text) if "<" in text else text


def one_line(text: str) -> str:
    return re.sub(r"[\t\n]+", " ", visible(text))


def is_visible(text: str) -> bool:
    return one_line(text) == text

"""The HTML that may stay. Every tag that opens also closes."""

import re

from sandboxd.outputs.sanitise.review import Review, TooIntricate
from sandboxd.outputs.sanitise.rules import Rules

MAX_OPEN = 64
TAG = re.compile(
    r"<(/?)([a-z][a-z0-9]*+)"
    r"""((?:\s++[a-z][\w:.-]*+(?:\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s"'=<>`]++))?)*+)\s*+(/?)>""",
    re.ASCII | re.IGNORECASE,
)
_ATTRIBUTE = re.compile(r"""\s+([\w:.-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+)))?""", re.ASCII)
_EMPTY = {"br", "hr", "img"}
_END_IMPLIED = {"dd", "dt", "li", "p", "tbody", "td", "tfoot", "th", "thead", "tr"}
_OTHERS = "a abbr b blockquote code del details div dl em h1 h2 h3 h4 h5 h6 i ins kbd mark ol pre s samp span strong"
_SAFE = {*_EMPTY, *_END_IMPLIED, *_OTHERS.split(), "sub", "summary", "sup", "table", "ul", "var"}
# No value holds what Markdown would act on, so a tag is harmless even where it is read as text.
_URL = r"[^\s`|\\\[\]<>\"']*"
_VALUES = {
    "align": "left|right|center|justify",
    "alt": r"(?!.*www\.)[\w ,.!?()'+%-]{0,200}",
    "href": _URL,
    "open": "|open|true",
    "src": _URL,
    **dict.fromkeys(("colspan", "height", "rowspan", "start", "width"), r"[0-9]{1,4}(?:%|px)?"),
}


def rewritten(tag: re.Match[str], rules: Rules) -> str | None:
    """Without its unsafe attributes; None if it is to be shown as text."""
    slash, name, attributes, end = tag.groups()
    if name.lower() not in _SAFE or (slash and (attributes or end)):
        return None
    kept = ""
    for attribute in _ATTRIBUTE.finditer(attributes):
        key, value = attribute[1].lower(), attribute[2] or attribute[3] or attribute[4] or ""
        if key not in _VALUES and "=" not in attribute[0]:
            return None  # as in `a<b and c>d`
        is_safe = key in _VALUES and re.fullmatch(_VALUES[key], value, re.IGNORECASE)
        if is_safe and (key not in ("href", "src") or rules.may_link(value)):
            kept += attribute[0]
    return (tag[0] if kept == attributes else f"<{name}{kept}>").replace("\n", " ")


def balanced(review: Review, tag: re.Match[str], floor: int) -> str | None:
    """What must stand in a safe tag's place, if anything. It cannot close the first `floor` of the open tags."""
    name, stack = tag[2].lower(), review.open_tags
    if name in _EMPTY or name in _END_IMPLIED:
        return None
    if not tag[1]:
        stack.append(name)
        if len(stack) > MAX_OPEN:
            raise TooIntricate
        return None
    if name not in stack[floor:]:
        return "&lt;" + tag[0][1:]
    inner = ""
    while (top := stack.pop()) != name:
        inner += f"</{top}>"
    return inner + tag[0] if inner else None


def close_all(review: Review) -> None:
    if review.open_tags:
        review.insert(len(review.text), "\n\n" + "".join(f"</{name}>" for name in reversed(review.open_tags)))

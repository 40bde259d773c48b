"""Fences and formulas that GitHub draws, and so can link, fetch or hide."""

import re

MATH_HAZARD = re.compile(
    r"\\(?=href|url|includegraphics|[hv]?phantom|(?:text|page|define|f)?color|style|class|cssId|data|require|unicode"
    r"|mmlToken|bbox|[gex]?def(?![a-z])|let(?![a-z])|(?:re)?new(?:command|environment)|toggle|(?:math|text)tip|label"
    r"|(?:math)?[lrc]lap|smash|DeclareMathOperator)"
)
_HAZARDS = {
    "math": re.compile(rf"{MATH_HAZARD.pattern}|(?<!\\)%|\\\\%"),
    # Links, images, comments, settings, HTML, styles, and the escapes that could spell any of them.
    "mermaid": re.compile(
        r"//|\\|%%|@\{|\$\$|\]\(|<(?!br ?/?>|(?<=<<)[\w ]++>>)[a-z!/]|www\.|url\s*\(|\A\s*---|\$link|\$sprite"
        r"|(?!(?<=:)#(?:[0-9a-f]{3}){1,2};$)[#&]\w+;"  # but for a colour that ends a line
        r"|(?:^|;)[ \t>]*+(?:click|links?|callback|properties|details|acc(?:Title|Descr))\b|\bhref\b"
        r"|(?:display|opacity|visibility|font-size)\s*:|:\s*transparent",
        re.IGNORECASE | re.MULTILINE,
    ),
    **dict.fromkeys(("geojson", "topojson"), re.compile(r"//|[\\<]")),
}


def is_hazardous(language: str, content: str) -> bool:
    """A language's name may have a suffix, as in `mermaid,x`."""
    name = re.split(r"\W", language.lower().lstrip("{."))[0]
    return name in _HAZARDS and bool(_HAZARDS[name].search(content))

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
        r"//|\\|%%|@\{|\$\$|\]\(|<(?!br ?/?>|<)(?<!<<)[a-z!/]|[#&]\w+;|www\.|url\s*\(|\A\s*---|\$link|\$sprite"
        r"|(?:^|;)[ \t>]*+(?:click|links?|callback|properties|details|acc(?:Title|Descr))\b|\bhref\b"
        r"|(?:display|opacity|visibility|font-size)\s*:|:\s*transparent",
        re.IGNORECASE | re.MULTILINE,
    ),
    **dict.fromkeys(("geojson", "topojson"), re.compile(r"//|[\\<]")),
}


def is_hazardous(language: str, content: str) -> bool:
    hazard = _HAZARDS.get(language.lower())
    return bool(hazard and hazard.search(content))

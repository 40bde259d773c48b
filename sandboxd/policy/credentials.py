"""Telling a credential by its name or its shape."""

import re

MASK = "[masked]"

_NAME = re.compile(
    r"TOKEN(?!IZER)(?<!_THINKING_TOKEN)(?<!_OUTPUT_TOKEN)(?<!MAX_TOKEN)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|API_?KEY|ACCESS_?KEY|PRIVATE_?KEY|AUTH(?!OR(?!IZ))"
    r"|CONN(ECTION)?_?STR|WEBHOOK|(^|[_.-])(KEYS?|PASS|PAT|DSN|JWT|SAS|CREDS?|BEARER|SESSION|JITCONFIG)($|[_.-])"
    r"|[_.-]PWD$",
    re.IGNORECASE,
)
SHAPE = re.compile(
    r"""
    (?<![A-Za-z0-9])(?:
        gh[pousr]_[A-Za-z0-9_.-]{20,} | github_pat_\w{20,} | glpat-[\w-]{20,}
      | [sr]k[-_](?=[\w-]{0,200}[0-9A-Z])[\w-]{20,} | sk-(?:ant|proj)-[\w-]{8,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | ya29\.[\w-]{20,}
      | xox[a-z]-[\w-]{10,} | (?:npm|hf)_[A-Za-z0-9]{30,} | pypi-Ag[\w-]{30,} | dckr_pat_[\w-]{20,}
      | hv[sb]\.[\w-]{20,} | SG\.[\w-]{20,}\.[\w-]{20,} | AGE-SECRET-KEY-\w+
      | (?<![_-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*
      | (?i:Bearer|Basic)\ (?=[\w.~+/=-]{0,200}[0-9=])[\w.~+/=-]{16,}
      | (?i:password|passwd|pwd|secret|token|api_?key|accountkey|sig)"?\s?[=:]\s?"?[^\s;&"/$][^\s;&"]{5,}
    )
    | (?<=[a-z])(?:Password|Passphrase|Secret|(?:Access|Api|Auth)Token|ApiKey)"?\s?[=:]\s?"?[^\s;&"/$][^\s;&"]{5,}
    | -----BEGIN\ [A-Z ]{0,30}PRIVATE\ KEY(?:\ BLOCK)?-*+
        (?:\s|\\[nr]|[\w+/=:,-]{16,}+|[\w+/=]++(?=(?:\s|\\[nr])*+(?:-----END|\Z)))*+
    | (?<=://)[^\s/@:]*+:[^\s/@]++(?=@)
    | (?:(?<=http://)|(?<=https://))[^\s/@:]{8,}+(?=@)
    | hooks\.slack\.com/services/[\w/]+
    """,
    re.VERBOSE | re.ASCII,
)


def names_a_credential(name: str) -> bool:
    return bool(_NAME.search(name))


def holds_a_credential(text: str) -> bool:
    return bool(SHAPE.search(text))


def mask_credentials(text: str, known: list[str]) -> str:
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return SHAPE.sub(MASK, text)

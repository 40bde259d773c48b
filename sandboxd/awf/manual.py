"""The table as text. `python -m sandboxd.awf.manual docs/awf.md` rewrites that page's generated part."""

import sys
import textwrap
from pathlib import Path

from sandboxd.awf.table import INERT, REFUSED, SETTINGS, TRANSLATED, Setting

_MARK = "<!-- From here on, `python -m sandboxd.awf.manual docs/awf.md` writes this page. -->\n"
_USAGE = """\
Usage: awf [OPTIONS] -- COMMAND [ARG...]
       awf logs [stats|summary|audit] [OPTIONS]

Runs a command in a sandboxd jail, with AWF's options. One word after -- is
shell text, and several are arguments. docs/awf.md has the config's keys, and
what differs from AWF.
"""


def help_lines() -> list[str]:
    lines = [*_USAGE.splitlines(), "", "Options, each with its key in sandboxd's policy:"]
    for setting in SETTINGS:
        if setting.flags and setting.fate == TRANSLATED:
            value = {"switch": "", "commas": " A,B", "count": " N", "number": " N"}.get(setting.kind, " VALUE")
            meaning = ". ".join(filter(None, (setting.target, setting.note.replace("`", ""))))
            lines += textwrap.wrap(
                f"  {', '.join(setting.flags) + value:<36} {meaning}", 100, subsequent_indent=" " * 39
            )
    for title, fate in (("Accepted, and without effect:", INERT), ("Refused:", REFUSED)):
        flags = " ".join(setting.flags[-1] for setting in SETTINGS if setting.flags and setting.fate == fate)
        lines += ["", title, *(f"  {line}" for line in textwrap.wrap(flags, 98, break_on_hyphens=False))]
    return lines


def regenerated(page: str) -> str:
    lines = ["", "## Translated", "", "| Flag | Key, and AWF's variable | Becomes | Note |", "|---|---|---|---|"]
    for each in SETTINGS:
        if each.fate == TRANSLATED:
            keys = _code(each.key, each.variable and f"${each.variable}")
            lines.append(f"| {_code(*each.flags)} | {keys} | {_code(each.target)} | {each.note} |")
    for title, fate in (("Accepted, and without effect", INERT), ("Refused", REFUSED)):
        by_reason: dict[str, list[Setting]] = {}
        for each in SETTINGS:
            if each.fate == fate:
                by_reason.setdefault(each.note, []).append(each)
        lines += ["", f"## {title}", "", "| Flags and keys | Why |", "|---|---|"]
        lines += (f"| {', '.join(map(_names, all_))} | {why[0].upper()}{why[1:]} |" for why, all_ in by_reason.items())
    return page.partition(_MARK)[0] + _MARK + "\n".join(lines) + "\n"


def _names(setting: Setting) -> str:
    remark = f" (unless {_code(*setting.harmless)})" if setting.harmless else " (with a warning)" * setting.warns
    return _code(*setting.flags, setting.key) + remark


def _code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names if name)


if __name__ == "__main__":
    (path := Path(sys.argv[1])).write_text(regenerated(path.read_text()))

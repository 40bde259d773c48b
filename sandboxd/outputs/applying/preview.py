"""Items as Markdown, for the job's summary and for a person who approves."""

import json
import re
from collections.abc import Callable, Container, Sequence

from sandboxd.outputs import sanitise
from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.diffs import diff_of
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Outcome
from sandboxd.outputs.spelling import spelled_out

MAX_SUMMARY_BYTES = 1_000_000  # GitHub drops a summary of over 1 MiB
MAX_LISTED = 50
HEADING = "> [!CAUTION]\n> **This did not pass its checks.**"


def preview(item: Item) -> str:
    """All that the agent wrote is code here, so none of it can pass for a heading or a state of ours."""
    parts = [f"### {item.number}. {item.type.name}", heading(item), fields_of(item, _fenced)]
    for commit in item.changes.commits if item.changes else ():
        diff = "\n".join(line for file in commit.files for line in diff_of(file))
        parts += [_fenced(commit.message.rstrip("\n")), _fenced(diff, "diff")]
    return "\n\n".join(filter(None, parts))


def heading(item: Item, withheld: Container[str] = (), log: str | None = None) -> str:
    """The checks that it failed, as one quotation. Their details are code, but for those `withheld`, left to `log`."""
    if not item.failures:
        return ""
    lines, place = [], f"[the run's log]({log})" if log else "the run's log"
    for each in item.failures:
        lines += ["", f"**The check `{each.check}` failed:** {each.summary}."]
        if each.detail and each.check in withheld:
            lines[-1] += f" See {place}."
        elif each.detail:
            lines += ["", *_fenced(each.detail).split("\n")]
    return "\n".join([HEADING, *(f"> {line}".rstrip() for line in lines)])


def fields_of(item: Item, show: Callable[[str], str] = str) -> str:
    """`show` is for what was sanitised as Markdown."""
    prose = {name for name, each in item.type.arguments.items() if each.kind == "markdown"}
    listed = [f"- {name}: {_as_text(value)}" for name, value in item.fields.items() if name not in prose]
    listed += [f"- protected: {_as_text(item.protected)}"] if item.protected else []
    texts = [f"**{name}**\n\n{show(value)}" for name, value in item.fields.items() if name in prose]
    return "\n\n".join(filter(None, ["\n".join(listed), *texts]))


def files_of(item: Item) -> str:
    files = [*{file.path: file for file in (item.changes.files if item.changes else ())}.values()]
    listed = [f"- {sanitise.literal(file.path[:200])}: {_kind(file)}" for file in files[:MAX_LISTED]]
    return "\n".join([*listed, *[f"- and {len(files) - MAX_LISTED} more"] * (len(files) > MAX_LISTED)])


def summary(outcomes: Sequence[Outcome]) -> str:
    """What was rejected is not shown, only why."""
    rows = [f"| {each.number} | {each.type or ''} | {each.state} | {_reason(each)} |\n" for each in outcomes]
    previews = [f"\n{preview(each.item)}\n" for each in outcomes if each.item and each.state != "rejected"]
    kept, room = [], MAX_SUMMARY_BYTES
    for part in (parts := [*rows, *previews]):
        if (size := len(part.encode())) <= room:
            kept.append(part)
            room -= size
    rest = "\nThe rest does not fit here.\n" * (len(kept) < len(parts))
    return f"## Safe Outputs\n\n| Item | Type | State | Reason |\n|---|---|---|---|\n{''.join(kept)}{rest}\n"


def _reason(outcome: Outcome) -> str:
    """That of an applied item begins with GitHub's own URL."""
    url = re.match(r"(https?://[^\s;<>|]+)(?:; |$)", outcome.reason) if outcome.state == "applied" else None
    rest = outcome.reason[url.end() :] if url else outcome.reason
    return " ".join(filter(None, [url and f"<{url[1]}>", rest and sanitise.literal(rest)]))


def _as_text(value: object) -> str:
    return sanitise.literal(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _kind(file: FileChange) -> str:
    return "added" if file.old is None else "deleted" if file.new is None else "changed"


def _fenced(text: str, language: str = "text") -> str:
    text = re.sub("`{64}(?=`)", r"\g<0> ", spelled_out(text))  # in GitHub's parser, a run of 255 closes any fence
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"

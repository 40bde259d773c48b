"""Runs each check on each item that it applies to. One that cannot run has failed."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from sandboxd.errors import Refusal, explain
from sandboxd.outputs.checks.command import run_command
from sandboxd.outputs.checks.finding import NOT_RUN, Finding
from sandboxd.outputs.checks.rubric import score
from sandboxd.outputs.checks.scope import check_scope
from sandboxd.outputs.checks.settings import Check
from sandboxd.outputs.code.checkout import directories
from sandboxd.outputs.detection.files import visible
from sandboxd.outputs.detection.verdict import defused
from sandboxd.outputs.gates.secrets import SecretGate, secrets_in
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.proposals import Vetted

# A workflow hands its verdict on in one variable, which may have 128 KiB.
MAX_FINDINGS, MAX_DETAIL_BYTES, MAX_ALL_DETAIL_BYTES = 400, 2000, 20_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\r(?=\n)")
_TROUBLE = (Refusal, OSError, RecursionError, subprocess.TimeoutExpired)


@dataclass
class Checked:
    findings: list[Finding] = field(default_factory=list)
    credits: float = 0


def run_checks(
    vetted: Vetted, task: Callable[[], str], environment: Mapping[str, str], objects: str | None = None
) -> Checked:
    """`task` gives what the agent was asked. `objects` is git's directory of that name, by default this checkout's."""
    checked, objects = Checked(), objects or os.path.join(directories(".")[1], "objects")
    checks, room, covered = vetted.policy.settings.general.checks, MAX_FINDINGS, []
    for item in vetted.approved:
        if (room := room - sum(check.applies_to(item) for check in checks.values())) >= 0:
            covered.append(item)

    def run(name: str, check: Check, items: list[Item]) -> list[Finding]:
        if check.rubric:
            findings, credits = score(name, check, items, vetted, task(), environment)
            checked.credits += credits
            return findings
        [item] = items
        assert item.changes
        if check.scope:
            return [check_scope(name, check.scope, item.number, item.changes)]
        return [run_command(name, check, item, vetted, objects, environment)]

    for name, check in checks.items():
        items = [item for item in covered if check.applies_to(item)]
        for batch in filter(None, [items] if check.rubric else [[item] for item in items]):
            try:
                checked.findings += run(name, check, batch)
            except _TROUBLE as error:
                checked.findings += [Finding(each.number, name, False, NOT_RUN, explain(error)) for each in batch]
    checked.findings = _fit_to_show(checked.findings, checks, SecretGate(Gates(), secrets_in(environment)))
    return checked


def _fit_to_show(findings: list[Finding], checks: dict[str, Check], gate: SecretGate) -> list[Finding]:
    """A detail goes into logs and previews. Of a command's output, the end says most."""
    shown = []
    room = min(MAX_DETAIL_BYTES, MAX_ALL_DETAIL_BYTES // max(sum(not each.passed for each in findings), 1))
    for finding in findings:
        text = "" if finding.passed else _COLOUR.sub("", finding.detail).strip()
        try:
            gate.check_record({"detail": text})
        except Rejected:
            text = "This is withheld, since it holds a secret."
        if len(whole := visible(text).encode()) > room:
            whole = b"..." + whole[-room:] if checks[finding.check].run else whole[:room] + b"..."
        shown.append(replace(finding, detail="\n".join(map(defused, whole.decode(errors="ignore").split("\n")))))
    return shown

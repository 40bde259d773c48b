"""`sandboxd outputs detect`: run the detector on the evidence, then the checks, and write down what came of it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from sandboxd.errors import Refusal, explain
from sandboxd.files import open_regular
from sandboxd.outputs.checks.running import run_checks
from sandboxd.outputs.detection.answer import Finding, Unreadable, read_answer
from sandboxd.outputs.detection.brief import Brief, lay_out
from sandboxd.outputs.detection.evidence import MAX_TEXT_LENGTH, Evidence
from sandboxd.outputs.detection.jail import Ending, run_detector
from sandboxd.outputs.detection.settings import Detection
from sandboxd.outputs.detection.verdict import MAX_REASONS, THREATS, Conclusion, Verdict, save, verdict_on, writes
from sandboxd.outputs.gates.secrets import SecretGate, secrets_in
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Rejected
from sandboxd.outputs.proposals import Vetted

_Judgement = tuple[Conclusion, list[str], tuple[str, ...]]  # with its reasons, and the threats


def detect(
    vetted: Vetted, evidence_directory: str, task_file: str | None, output: str, environment: Mapping[str, str]
) -> Verdict:
    """Raises Refusal only if `output` cannot be written. Any other trouble is a verdict that blocks."""
    save(verdict_on(vetted, "failed", ["it was interrupted"]), output)
    settings, credits = vetted.policy.settings.detection, 0.0
    if settings is None:
        verdict = verdict_on(vetted, "clear", ["threat detection is off, so nothing was examined"])
    elif not (writes(vetted) or any(vetted.memories.values())):
        verdict = verdict_on(vetted, "clear", ["nothing would be written, so nothing was examined"])
    else:
        try:
            judgement, credits = _examine(vetted, settings, evidence_directory, task_file, environment)
            conclusion, reasons, threats = judgement
        except (Refusal, OSError, RecursionError) as error:
            conclusion, reasons, threats = "failed", [explain(error)], ()
        gate = SecretGate(Gates(), secrets_in(environment))  # whichever gates the policy switches off
        verdict = verdict_on(vetted, conclusion, [_discreet(each, gate) for each in reasons[:MAX_REASONS]], threats)
    if verdict.conclusion == "clear" and vetted.policy.settings.general.checks:  # code that is a threat is not run
        checked = run_checks(vetted, lambda: task_of(evidence_directory, task_file), environment)
        verdict = replace(verdict, findings=checked.findings)
        credits += checked.credits
    save(verdict := replace(verdict, credits=credits) if credits else verdict, output)
    return verdict


def task_of(directory: str, task_file: str | None) -> str:
    """What the agent was asked: the file, or else what its record shows."""
    return _read_task(task_file) or Evidence(directory, None).texts["task"]


def _read_task(task_file: str | None) -> str | None:
    if not task_file:
        return None
    with open_regular(task_file) as file:
        return file.read(4 * MAX_TEXT_LENGTH).decode("utf-8-sig", errors="replace")


def _examine(
    vetted: Vetted, settings: Detection, directory: str, task_file: str | None, environment: Mapping[str, str]
) -> tuple[_Judgement, float]:
    """With the credits that it took."""
    task = _read_task(task_file)
    with tempfile.TemporaryDirectory(prefix="sandboxd-detection-", dir=environment.get("RUNNER_TEMP") or None) as top:
        (workspace := Path(top).resolve() / "workspace").mkdir()
        brief = lay_out(workspace, vetted, Evidence(directory, task), settings.prompt)
        ending = run_detector(workspace, vetted, settings, environment)
        return _judge(ending, brief, settings), ending.credits


def _judge(ending: Ending, brief: Brief, settings: Detection) -> _Judgement:
    """Clear only if every question was answered so. A threat in any answer stands, whatever became of the rest."""
    findings: list[Finding] = []
    unreadable: list[str] = []
    for answer in ending.answers:
        try:
            findings.append(read_answer(answer, brief.mark))
        except Unreadable as error:
            unreadable.append(str(error))
    if flagged := [finding for finding in findings if finding.threats]:
        threats = tuple(name for name in THREATS if any(name in finding.threats for finding in flagged))
        return "threat", [reason for finding in flagged for reason in finding.reasons], threats
    if ending.reason == "timeout":
        return "timeout", [f"it had {settings.timeout}"], ()
    if ending.complaint or len(ending.answers) != brief.questions:
        spent = ending.reason.startswith("max-") and f"its budget is used up: raise threat-detection.{ending.reason}"
        return "failed", [spent or ending.complaint or "it left a question unanswered"], ()
    if unreadable:
        return "unreadable", unreadable[:1], ()
    return "clear", [reason for finding in findings for reason in finding.reasons], ()


def _discreet(reason: str, gate: SecretGate) -> str:
    """A detector that finds a secret is apt to quote it, and its reasons go into logs."""
    reason = "".join(each for each in " ".join(reason.split()) if each.isprintable())
    try:
        gate.check_record({"reason": reason})
    except Rejected:
        return "a reason is withheld, since it holds a secret"
    return reason

"""The stage `detect`: gates and a second agent judge the proposals, and what changed in memory. Then the checks run."""

from dataclasses import replace

import msgspec

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.outputs import sanitise
from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.checks.finding import told
from sandboxd.outputs.detection.detect import detect
from sandboxd.outputs.detection.proposed import describe_memory
from sandboxd.outputs.detection.verdict import objection
from sandboxd.outputs.item import Rejected
from sandboxd.workflows import detector
from sandboxd.workflows.job import PROMPT, Job, seal
from sandboxd.workflows.learning import recorder_of
from sandboxd.workflows.memory.keeping import cached
from sandboxd.workflows.memory.validating import validate
from sandboxd.workflows.memory.vetting import Offer, differences
from sandboxd.workflows.proposed import read_proposed

MAX_EXAMINED_BYTES = 2 << 20  # of each memory's diff, which must not use up the detector's budget


def run(job: Job) -> int:
    agent = job.directory / "agent"
    examined = seal(agent)
    if job.environment.get("SANDBOXD_AGENT", examined) != examined:
        raise Refusal("the artifact `agent` is not the one that its job made; run all of the jobs again")
    proposed = read_proposed(job)
    vetted, lines = proposed.outputs, []
    for offer in () if vetted.policy.settings.general.staged else proposed.memories:
        try:
            vetted.memories[offer.memory.name] = _to_examine(job, offer, bool(vetted.policy.settings.detection))
        except Rejected as rejection:
            lines.append(f"{offer.memory.name} will not be saved: {rejection}")
    lines += [f"item {each.number} is rejected: {each.reason}" for each in vetted.outcomes if each.state == "rejected"]

    settings, environment = detector.chosen(job.workflow.engine, vetted.policy.settings, job.environment)
    vetted.policy = replace(vetted.policy, settings=settings)
    path = str(job.directory / "verdict.json")
    verdict = detect(vetted, str(agent), str(job.activation / PROMPT), path, environment)
    if verdict.credits and not job.is_preview:  # a run that is stopped here has cost money too
        recorder_of(job).record_cost()
    problem = objection(path, vetted)
    if seal(agent) != examined:
        raise Refusal("the artifact `agent` changed while it was examined; run this job again")
    job.set_outputs(verdict=msgspec.json.encode(verdict).decode(), seal=examined, passed=str(not problem).lower())
    is_examined = vetted.policy.settings.detection and (verdict.items or any(vetted.memories.values()))
    say(*(lines := [problem or ("no threat was found" if is_examined else verdict.reasons[0]), *lines[:50]]))
    job.summarise("## Threat detection\n\n" + "".join(f"- {sanitise.literal(line)}\n" for line in lines))
    if checked := [*told(verdict.findings)]:
        say(*checked)
        job.summarise(
            "\n## Checks\n\n"
            + "".join(f"- item {each.item}: {sanitise.literal(each.headline)}\n" for each in verdict.findings)
        )
    return 1 if problem else 0


def _to_examine(job: Job, offer: Offer, has_detector: bool) -> list[FileChange]:
    """Raises Rejected."""
    if offer.problem:
        raise Rejected(offer.problem)
    validate(offer.memory, offer.files, job.environment)
    changes = _unexamined(job, offer)
    if has_detector and _size(changes) > MAX_EXAMINED_BYTES:
        raise Rejected(f"its changes are over {MAX_EXAMINED_BYTES >> 20} MiB, too much to examine; keep less")
    return changes


def _unexamined(job: Job, offer: Offer) -> list[FileChange]:
    """A cache comes whole. What this job's own copy of it holds too has passed before."""
    changes = offer.changes
    if offer.memory.kind == "cache":
        old = cached(job, offer.memory)
        changes = differences(old, dict.fromkeys(old) | {each.path: each.new for each in changes})
    return [replace(each, old=b"") if each.new is None else each for each in changes]  # a deletion needs only its name


def _size(changes: list[FileChange]) -> int:
    return sum(len(line.encode()) + 1 for line in describe_memory("", changes))

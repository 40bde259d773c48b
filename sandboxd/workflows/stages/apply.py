"""The stage `apply`: the only one that writes what an agent made, and only the bytes that `detect` passed."""

import json

import msgspec

from sandboxd.cli.approving import approval
from sandboxd.cli.output import say
from sandboxd.cli.outputs import print_outcomes
from sandboxd.errors import Refusal
from sandboxd.outputs import applying, sanitise
from sandboxd.outputs.detection.verdict import Verdict, enforce, writes
from sandboxd.outputs.item import Rejected
from sandboxd.outputs.proposals import Vetted
from sandboxd.workflows.job import Job, seal
from sandboxd.workflows.learning import recorder_of
from sandboxd.workflows.memory import saving
from sandboxd.workflows.memory.files import lay, remove
from sandboxd.workflows.memory.vetting import Offer
from sandboxd.workflows.proposed import Proposed, read_proposed
from sandboxd.workflows.signals import unlock_for_writes

_MAX_LISTED = 20


def run(job: Job) -> int:
    if seal(job.directory / "agent") != job.environment.get("SANDBOXD_AGENT"):
        raise Refusal("the artifact `agent` is not the one that detection examined; run all of the jobs again")
    proposed = read_proposed(job, is_scanned=True)  # this job may have no jail, and writes only the verdict's items
    vetted = proposed.outputs
    verdict = _verdict(job, vetted)
    # Even with no detector, that job's gate knew the engine's key, and this one's does not.
    for number in {item.number for item in writes(vetted)}.difference(verdict.items):
        vetted.outcomes[number - 1].reject("the job `detection` rejected it; its log says why")
        vetted.outcomes[number - 1].item = None

    general = vetted.policy.settings.general
    is_preview = job.is_preview or general.staged
    if vetted.outcomes:
        unlock_for_writes(job)
        asks = approval(None, vetted, job.environment) if general.approval and not is_preview else None
        record = recorder_of(job).record
        applying.apply(
            vetted, job.environment, staged=is_preview, approve=asks, journal=None, report=print_outcomes, record=record
        )
    if general.jobs:
        _hand_on(job, vetted)
    is_all_saved = _save_memories(job, proposed, verdict)
    return 0 if is_all_saved and all(each.state != "rejected" for each in vetted.outcomes) else 1


def _verdict(job: Job, vetted: Vetted) -> Verdict:
    (path := job.directory / "verdict.json").write_text(job.environment.get("SANDBOXD_VERDICT", ""), "utf-8")
    try:
        verdict = msgspec.json.decode(path.read_bytes(), type=Verdict)
    except ValueError:
        raise Refusal("SANDBOXD_VERDICT holds no verdict of this version of sandboxd; run `detection` again") from None
    if problem := enforce(str(path), vetted):
        raise Refusal(f"nothing is written: {problem}")
    return verdict


def _hand_on(job: Job, vetted: Vetted) -> None:
    (directory := job.directory / "items").mkdir(exist_ok=True)
    (directory / "agent_output.json").write_text(json.dumps(vetted.handed_on, ensure_ascii=False), "utf-8")
    job.set_outputs(types=json.dumps(sorted({item["type"] for item in vetted.handed_on["items"]})))


def _save_memories(job: Job, proposed: Proposed, verdict: Verdict) -> bool:
    for memory in job.workflow.memories:
        remove(job.shared / memory.directory)  # so that a cache step can find nothing else
    lines, is_all_saved = [], True
    for offer in proposed.memories:
        try:
            lines.append(f"{offer.memory.name}: {_save(job, proposed, offer, verdict)}")
        except (Rejected, Refusal) as error:
            lines.append(f"{offer.memory.name} is not saved: {error}")
            is_all_saved = False
    if lines:
        say(*lines)
        job.summarise("## Memory\n\n" + "".join(f"- {sanitise.literal(line)}\n" for line in lines))
    return is_all_saved


def _save(job: Job, proposed: Proposed, offer: Offer, verdict: Verdict) -> str:
    """Returns what came of it."""
    if offer.problem:
        raise Rejected(offer.problem)
    if proposed.outputs.policy.settings.general.staged:
        return f"staged, so nothing was saved ({_listed(offer)})"
    if offer.memory.name not in verdict.memories:
        raise Rejected("the job `detection` did not pass it; its log says why")
    if offer.memory.kind == "repo" and not job.is_preview:
        return saving.push(offer, proposed.outputs, proposed.gate, job.environment)
    # For the cache's step. In a preview, the local runner keeps either kind on this machine.
    lay(job.shared / offer.memory.directory, offer.files)
    job.set_outputs(memory="true", **{offer.memory.name: "true"})
    return f"{'kept on this machine only' if job.is_preview else 'handed to the cache'} ({_listed(offer)})"


def _listed(offer: Offer) -> str:
    names = [each.path + " deleted" * (each.new is None) for each in offer.changes]
    more = [f"{len(names) - _MAX_LISTED:,} more"] * (len(names) > _MAX_LISTED)
    return ", ".join([*names[:_MAX_LISTED], *more]) or "no files"

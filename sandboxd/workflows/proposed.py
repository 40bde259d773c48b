"""What the agent's job handed on, as the stages `detect` and `apply` both read it."""

import json
import os
from dataclasses import dataclass, replace

import msgspec

from sandboxd.errors import Refusal
from sandboxd.outputs.gates.secrets import SecretGate, secrets_in
from sandboxd.outputs.proposals import Vetted, vet
from sandboxd.outputs.settings import KEY
from sandboxd.workflows.job import POLICY, Job
from sandboxd.workflows.memory.vetting import Offer, offers


@dataclass(frozen=True)
class Proposed:
    outputs: Vetted
    memories: list[Offer]
    gate: SecretGate


def read_proposed(job: Job, is_scanned: bool = False) -> Proposed:
    """Every rule comes from the activation. Raises Refusal."""
    policy, proposals = job.activation / POLICY, str(job.directory / "agent")
    if not os.path.isdir(proposals):
        raise Refusal("the artifact `agent` was not downloaded; run all of the jobs again")
    if (settings := json.loads(policy.read_bytes())).get(KEY) is None:  # memory alone is gated and examined as well
        policy, proposals = job.directory / "memory-policy.json", os.devnull
        policy.write_text(json.dumps(settings | {KEY: {}}, ensure_ascii=False), "utf-8")
    vetted = vet(str(policy), proposals, job.environment, is_scanned)
    vetted = replace(vetted, context=msgspec.structs.replace(vetted.context, tracker_id=job.workflow.tracker_id))
    gate = SecretGate(vetted.policy.settings.general.gates, secrets_in(job.environment))
    return Proposed(vetted, offers(job, gate), gate)

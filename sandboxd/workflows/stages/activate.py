"""Admits the event, and fixes all that later jobs go by: the workflow, its policy and its prompt."""

import shutil

import msgspec

from sandboxd.workflows import learning, prompt, signals
from sandboxd.workflows.job import POLICY, PROMPT, WORKFLOW, Job, seal
from sandboxd.workflows.occasion import Occasion
from sandboxd.workflows.stages import admit


def run(job: Job) -> int:
    workflow, root = admit.current(job)
    with Occasion(job.environment) as occasion:
        if not (decision := admit.decide(job, workflow, occasion)):
            job.set_outputs(**decision.outputs)
            return 0
        lessons = learning.lessons_for(occasion.context)
        policy, text = prompt.prepare(workflow, root, job.environment, decision.outputs, lessons)
        shutil.rmtree(directory := job.directory / "activation", ignore_errors=True)
        directory.mkdir(parents=True)
        (directory / WORKFLOW).write_bytes(msgspec.json.encode(workflow))
        (directory / POLICY).write_bytes(msgspec.json.format(msgspec.json.encode(policy)))
        (directory / PROMPT).write_text(text, encoding="utf-8")
        (directory / learning.PROMPT_VERSION).write_text(prompt.version(workflow, root), encoding="utf-8")
        # Only now, so that a failure above leaves nothing on GitHub to undo.
        made = msgspec.json.encode(signals.start(msgspec.structs.replace(workflow, policy=policy), occasion, decision))
        (directory / signals.SIGNALS).write_bytes(made)
        texts = prompt.event_text(occasion.github["event"])
        job.set_outputs(**decision.outputs, **texts, seal=seal(directory), signals=made.decode())
    return 0

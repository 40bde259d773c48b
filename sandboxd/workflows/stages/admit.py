"""Decides whether the event may start the workflow, before any step of the author's runs."""

from pathlib import Path

from msgspec.structs import replace

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.outputs import sanitise
from sandboxd.workflows import admission, reading
from sandboxd.workflows.choice import chosen_in
from sandboxd.workflows.job import Job
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.occasion import Occasion


def run(job: Job) -> int:
    workflow, _ = current(job)
    with Occasion(job.environment) as occasion:
        job.set_outputs(**decide(job, workflow, occasion).outputs)
    return 0


def current(job: Job) -> tuple[Workflow, Path]:
    """As the trusted source has it, with that source's root. The lock's permissions were worked out from it."""
    if not (given := job.environment.get("SANDBOXD_WORKFLOW")):
        raise Refusal("SANDBOXD_WORKFLOW is not set; run `sandboxd compile` to write the lock file again")
    path = job.workspace / given
    if not path.is_file():
        raise Refusal(f"{given} is not there; a pull request runs only workflows that its base branch has")
    workflow = reading.read(str(path), may_fetch=False, choice=chosen_in(job.environment))
    if not isinstance(workflow, Workflow) or workflow.digest != job.environment.get("SANDBOXD_DIGEST"):
        raise Refusal(
            f"the lock file was not compiled from {given}; run `sandboxd compile` and commit both. "
            "A pull request cannot run a workflow that it changes; one that is older than a change needs updating"
        )
    return workflow, path.parents[len(Path(workflow.path).parts) - 1]


def decide(job: Job, workflow: Workflow, occasion: Occasion) -> admission.Decision:
    on = workflow.on
    if chosen_in(job.environment).is_replay:  # it was admitted in its day, and GitHub would now answer otherwise
        on = replace(on, roles=["all"], skip_roles=[], searches=[], rate_limit=None, stop_after=None)
    decision = admission.decide(on, occasion, workflow.condition)
    if decision.refusal:
        say(f"not started: {decision.refusal}")
        job.summarise(f"Not started: {sanitise.literal(decision.refusal)}\n")
    return decision

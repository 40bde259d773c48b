"""Before the author's steps: the shared directory, other commits, memory and programs."""

from sandboxd.workflows.agent import fetching
from sandboxd.workflows.agent.setting_up import engine_of, policy_of, programs_of
from sandboxd.workflows.agent.settings import LATE
from sandboxd.workflows.job import Job
from sandboxd.workflows.memory import keeping


def run(job: Job) -> int:
    workflow = job.workflow
    (job.shared / "agent").mkdir(parents=True, exist_ok=True)
    fetching.fetch_branches(job)
    fetching.fetch_pull(job)
    keeping.restore(job)
    # Or else the next stage installs them, once it has Node.js or the version.
    if "node" not in workflow.runtimes and not (workflow.engine.version or "").startswith(LATE):
        programs_of(job).provide(engine_of(job), policy_of(job))
    return 0

"""What a workflow's run takes from the daemon's store, and what it leaves there."""

from contextlib import closing
from typing import TYPE_CHECKING

from sandboxd.cli.output import say
from sandboxd.errors import explain
from sandboxd.feedback import lessons
from sandboxd.feedback.asking import daemon_in_passing, names_of
from sandboxd.outputs.context import Context, context_of
from sandboxd.workflows.agent.settings import LATE
from sandboxd.workflows.job import Job

if TYPE_CHECKING:
    from sandboxd.feedback.recording import Recorder

PROMPT_VERSION = "prompt-version"  # in the artifact `activation`


def lessons_for(context: Context) -> str:
    """The prompt's section. A run can do without it."""
    if not context.repository:
        return ""
    try:
        with closing(daemon_in_passing()) as daemon:
            return lessons.section(lessons.listing(daemon, *names_of(context)))
    except Exception as error:
        say(f"the prompt has no lessons: {explain(error)}")
        return ""


def recorder_of(job: Job) -> "Recorder":
    from sandboxd.feedback.recording import Recorder  # slow to import

    engine, version = job.workflow.engine, job.activation / PROMPT_VERSION
    return Recorder(
        context_of(job.environment, None),
        str(job.directory / "agent"),
        str(job.directory / "verdict.json"),
        engine=engine.id,
        model="" if (engine.model or LATE).startswith(LATE) else engine.model or "",
        prompt=version.read_text("utf-8") if version.exists() else "",
    )

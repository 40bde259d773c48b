"""A replay makes no writes, so the author's own steps and tools, which could, get no secret unasked."""

import re
from collections.abc import Iterator, Sequence

from sandboxd.errors import Refusal
from sandboxd.workflows import expressions
from sandboxd.workflows.local import shell
from sandboxd.workflows.local.runner import Runner, may_write
from sandboxd.workflows.source import texts

_JOBS_TOKEN = {"GITHUB_TOKEN": "${{ github.token }}"}  # which here is the author's own, with all of its rights


def check(runners: list[Runner], allowed: Sequence[str]) -> None:
    """Raises Refusal."""
    if names := sorted({name for each in runners for name in _lent(each)} - {name.upper() for name in allowed}):
        flags = " ".join(f"--allow-secret {name}" for name in names)
        raise Refusal(
            f"a replay makes no writes, and the workflow's own steps or tools could write with {', '.join(names)}; "
            f"make sure that they can only read, and add {flags}"
        )


def _lent(runner: Runner) -> Iterator[str]:
    """The secrets that they name, and that the caller has. With no token, gh would use the caller's login."""
    held = [name for name, value in runner.secrets.items() if value or name in _JOBS_TOKEN]
    for text in _given(runner):
        for path in expressions.references(text) if "${{" in text else ():
            context, _, key = path.upper().partition(".")
            if context == "GITHUB" and key in ("", "*", "TOKEN"):
                context, key = "SECRETS", "GITHUB_TOKEN"
            if context == "SECRETS":
                yield from (name for name in held if key in ("", "*", name))


def _given(runner: Runner) -> Iterator[str]:
    """Every text that reaches a step or a tool of the author's. Actions have stand-ins here, which only read."""
    workflow = runner.setting.workflow
    yield from (text for _, text in texts(runner.lock.get("env")))
    for job in runner.lock["jobs"].values():
        own = [step for step in job.get("steps", ()) if "run" in step and not shell.stage_of(step)]
        if not may_write(job):  # or else a preview skips them
            yield from (text for _, text in texts([job.get("env"), job.get("outputs"), own]))
    variables = workflow.secrets.get("agent", {}) | _JOBS_TOKEN
    for _, text in texts([workflow.policy.get("mcp-servers"), workflow.policy.get("mcp-scripts")]):
        yield from (variables.get(name, "") for name in re.findall(r"\$\{(\w+)", text))

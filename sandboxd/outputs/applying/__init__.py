"""Writes vetted items to GitHub, each once."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from sandboxd.errors import Refusal, explain
from sandboxd.outputs.applying.expiry import close_expired
from sandboxd.outputs.applying.journal import Journal
from sandboxd.outputs.applying.preview import preview, summary
from sandboxd.outputs.applying.step import Approver, Step
from sandboxd.outputs.applying.task import Run
from sandboxd.outputs.applying.trail import Trail
from sandboxd.outputs.proposals import Outcome, Vetted

__all__ = ["apply", "close_expired", "preview"]


def apply(
    vetted: Vetted,
    environment: Mapping[str, str],
    *,
    staged: bool,
    approve: Approver | None,
    journal: str | None,
    report: Callable[[Outcome], None],
    record: Callable[[Vetted, Trail], None] | None = None,
) -> None:
    """Reports every outcome once, in the log's order, rejected ones too. Raises Refusal.

    Unless all is staged, `record` is told what was done, however far it got.
    """
    with ExitStack() as stack:
        run = Run(vetted, environment, stack)
        step = Step(vetted, run, Journal(journal, run.key, stack), report)
        if record and not (staged or vetted.policy.settings.general.staged):
            stack.callback(record, vetted, step.trail)
        step.take(staged, approve)
    if path := environment.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(summary(vetted.outcomes))
        except OSError as error:
            raise Refusal(f"cannot write GITHUB_STEP_SUMMARY: {explain(error)}") from None

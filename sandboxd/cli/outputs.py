"""`sandboxd outputs`. None of these needs root or the daemon but `detect`, and each imports its own code."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

import click

from sandboxd.cli.output import say, write_all
from sandboxd.cli.progress import Progress
from sandboxd.cli.views import inert_json
from sandboxd.errors import Refusal
from sandboxd.record_files import EVENTS, TRANSCRIPTS

if TYPE_CHECKING:
    from sandboxd.outputs.proposals import Outcome, Vetted

EXIT_REJECTED = 1
_policy = click.option("--policy", required=True, metavar="FILE", help="The policy, with its `safe-outputs`.")
_proposals = click.argument("proposals", metavar="PROPOSALS.jsonl|AUDIT_DIR")


@click.group()
def outputs() -> None:
    """Vet what an agent proposed, and write it to GitHub."""


def _vet(policy: str, proposals: str) -> Vetted:
    from sandboxd.outputs.proposals import vet

    with Progress("vetting the proposals"):
        return vet(policy, proposals, os.environ)


def print_outcomes(*outcomes: Outcome) -> None:
    lines = (json.dumps(each.shown(), ensure_ascii=False).encode(errors="replace") for each in outcomes)
    write_all(1, b"".join(map(inert_json, lines)))


def _record_beside(proposals: str) -> str:
    return proposals if os.path.isdir(proposals) else os.path.dirname(proposals) or "."


def _status(vetted: Vetted) -> int:
    return EXIT_REJECTED if any(each.state == "rejected" for each in vetted.outcomes) else 0


@outputs.command()
@_policy
@_proposals
def vet(policy: str, proposals: str) -> int:
    """Check proposals against the policy, with no model.

    Prints a line of JSON for each item. The status is 1 if any is rejected.
    """
    vetted = _vet(policy, proposals)
    print_outcomes(*vetted.outcomes)
    return _status(vetted)


@outputs.command()
@_policy
@click.argument("audit_dir")
@click.option("--task", metavar="FILE", help="What the agent was asked. Default: its command and first request.")
@click.option("-o", "--output", required=True, metavar="VERDICT", help="Write the verdict here.")
def detect(policy: str, audit_dir: str, task: str | None, output: str) -> int:
    """Have a second agent judge a run and its proposals.

    Then runs the policy's checks. The status is 1 unless the agent finds them clear.
    """
    from sandboxd.outputs.checks.finding import told
    from sandboxd.outputs.detection.detect import detect
    from sandboxd.outputs.detection.verdict import objection

    if os.path.isfile(output):
        os.truncate(output, 0)  # or a failure here would leave an older verdict standing
    vetted = _vet(policy, audit_dir)
    evidence = _record_beside(audit_dir)
    with Progress("waiting for the detector and the checks"):
        verdict = detect(vetted, evidence, task, output, os.environ)
    problem, is_examined = objection(output, vetted), verdict.items and vetted.policy.settings.detection
    for name in (EVENTS, TRANSCRIPTS) if is_examined else ():
        if not os.path.isfile(f"{evidence}/{name}"):
            say(f"the detector has not seen {name}, which is missing; give it the run's whole --audit-dir")
    say(problem or ("no threat was found" if is_examined else verdict.reasons[0]))
    say(*told(verdict.findings))
    return EXIT_REJECTED if problem else 0


@outputs.command()
@_policy
@_proposals
@click.option("--verdict", metavar="FILE", help="From `outputs detect`, and never from the agent's own job.")
@click.option("--staged", is_flag=True, help="Preview everything, and write nothing.")
@click.option("--ask", is_flag=True, help="Ask on the terminal before each item, as `approval: true` does.")
@click.option("--approve", metavar="N,...", help="In place of asking: the items that a person has approved.")
@click.option("--journal", metavar="FILE", help="Append each item's states here.")
@click.option("--output", metavar="FILE", help="Write the applied items here, for custom jobs.")
@click.option(
    "--engine",
    default="",
    metavar="NAME",
    help="The engine to list in `sandboxd outcomes`. Default: the run's command.",
)
@click.option("--prompt-version", default="", metavar="TEXT", help="The prompt's version, to list there too.")
def apply(
    policy: str,
    proposals: str,
    verdict: str | None,
    staged: bool,
    ask: bool,
    approve: str | None,
    journal: str | None,
    output: str | None,
    engine: str,
    prompt_version: str,
) -> int:
    """Vet again, and write each item to GitHub, once. The status is 1 if any is rejected or fails."""
    from sandboxd.cli.approving import approval
    from sandboxd.feedback.recording import Recorder
    from sandboxd.outputs import applying
    from sandboxd.outputs.detection.verdict import enforce

    vetted = _vet(policy, proposals)
    general = vetted.policy.settings.general
    is_preview = staged or general.staged
    if unused := sorted(general.messages.keys() - {"footer"}):
        say(f"messages.{unused[0]} is for a comment on the run's progress, and this command posts none")
    if general.jobs and not output and not is_preview:
        raise Refusal("the policy has custom jobs, which read their items from a file; name it with --output")
    if general.checks and is_preview and not verdict:
        say("the checks are not in this preview; give it the --verdict of `sandboxd outputs detect`")
    if (verdict or not is_preview) and (problem := enforce(verdict, vetted)):
        for each in vetted.outcomes:
            each.reject(problem if each.state == "approved" else each.reason)
            each.item = None  # a job's log is public too
    must_ask = approve is not None or ((ask or general.approval) and not is_preview)
    asks = approval(approve, vetted, os.environ) if must_ask else None
    recorder = Recorder(vetted.context, _record_beside(proposals), verdict, engine=engine, prompt=prompt_version)
    with open(output or os.devnull, "w", encoding="utf-8") as file:  # first, so that a bad path stops every write
        applying.apply(
            vetted,
            os.environ,
            staged=staged,
            approve=asks,
            journal=journal,
            report=print_outcomes,
            record=recorder.record,
        )
        json.dump(vetted.handed_on, file, ensure_ascii=False)
    return _status(vetted)


@outputs.command()
def expire() -> None:
    """Close the outputs whose `expires` has passed.

    Issues, pull requests and discussions, in GITHUB_REPOSITORY, with GITHUB_TOKEN.
    """
    from sandboxd.outputs.applying import close_expired
    from sandboxd.outputs.context import context_of

    with Progress("asking GitHub what has expired"):
        for url in close_expired(context_of(os.environ, None), os.environ):
            say(f"closed {url}")


@outputs.command()
@click.argument("pull_number", type=click.IntRange(1), required=False)
@click.option(
    "--required",
    type=click.IntRange(0, 10),
    metavar="N",
    default=1,
    show_default=True,
    help="Need this many approvals.",
)
def approvals(pull_number: int | None, required: int) -> None:
    """Set a pull request's status `sandboxd/approvals`.

    The approval of whoever asked for the pull request does not count.
    """
    from sandboxd.outputs.approvals import check

    say(check(os.environ, pull_number, required)[1])

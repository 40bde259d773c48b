"""`sandboxd outcomes` and `sandboxd lessons`. Each imports its own code."""

import getpass
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import click

from sandboxd.cli.client import Daemon
from sandboxd.cli.output import say, write_lines
from sandboxd.cli.progress import Progress
from sandboxd.errors import Refusal

EXIT_TROUBLE = 1
_NOTHING = "there is no output to follow; this must run as the user that applies outputs, with the same store"


def _repository(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    from sandboxd.feedback.asking import repository_key
    from sandboxd.policy.github import addresses

    if given is None:
        return None
    if not (found := re.fullmatch(r"(?:([\w.:-]+)/)?([\w.-]+/[\w.-]+)", given.strip(), re.ASCII)):
        raise click.BadParameter("give OWNER/NAME, or HOST/OWNER/NAME for another server")
    return repository_key(f"https://{found[1]}" if found[1] else addresses(os.environ)[0], found[2])


def _workflow(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    """Its file will do for its name."""
    found = given and re.fullmatch(r"(?:.*/)?(.+?)(?:\.md|(?:\.lock)?\.ya?ml)", given.strip())
    return found[1] if found else given and given.strip()


def _repo_option(**more: Any) -> Callable[[Any], Any]:
    words = "The workflow's repository. Default: $GITHUB_REPOSITORY" + ("." if more else ", or else all.")
    return click.option(
        "--repo", envvar="GITHUB_REPOSITORY", metavar="OWNER/NAME", callback=_repository, help=words, **more
    )


def _workflow_option(**more: Any) -> Callable[[Any], Any]:
    return click.option(
        "--workflow", metavar="NAME", callback=_workflow, help="The workflow's file, or that file's stem.", **more
    )


_days = click.option(
    "--days", type=click.IntRange(1, 400), metavar="N", default=90, show_default=True, help="Go back this far."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def _daemon() -> Iterator[Daemon]:
    from sandboxd.feedback.outbox import flush

    with closing(Daemon()) as daemon:
        flush(daemon)
        yield daemon


def _print_json(value: object) -> None:
    import msgspec

    write_lines(1, json.dumps(msgspec.to_builtins(value), indent=2).splitlines())


@click.group(invoke_without_command=True)
@_repo_option()
@_workflow_option()
@_days
@_json
@click.option(
    "--fail-on-drop",
    is_flag=True,
    help="Exit with 1 if the acceptance rate of a row still in use has dropped beyond chance.",
)
@click.pass_context
def outcomes(
    context: click.Context, repo: str | None, workflow: str | None, days: int, as_json: bool, fail_on_drop: bool
) -> int:
    """Show how many of each workflow's outputs people accepted, and at what cost."""
    if command := context.invoked_subcommand:
        if any(context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE for name in context.params):
            raise click.UsageError(f"give the options after `{command}`")
        return 0
    from sandboxd.feedback import rates, views

    with _daemon() as daemon:
        report = rates.report(daemon, days, repo, workflow)
    if as_json:
        _print_json(report)
    elif report.rates:
        write_lines(1, views.rate_lines(report))
    else:
        say(f"there are no outcomes of the last {days} days; workflows and `outputs apply` record them as they write")
    return EXIT_TROUBLE if fail_on_drop and any(each.drop and each.is_in_use for each in report.rates) else 0


@outcomes.command("list")
@_repo_option()
@_workflow_option()
@_days
@click.option(
    "-n", "--limit", type=click.IntRange(1, 10_000), metavar="N", default=100, show_default=True, help="List this many."
)
@_json
def list_outputs(repo: str | None, workflow: str | None, days: int, limit: int, as_json: bool) -> None:
    """List single outputs and what became of them, newest first."""
    from sandboxd.feedback import asking, views
    from sandboxd.store.feedback_types import Output

    with _daemon() as daemon:
        found = asking.fetch(
            daemon, "/v1/outcomes", list[Output], repository=repo, workflow=workflow, days=days, limit=limit
        )
    _print_json(found) if as_json else write_lines(1, views.output_lines(found))


@outcomes.command()
@_repo_option()
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 10_000),
    metavar="N",
    default=100,
    show_default=True,
    help="Ask about this many outputs of each repository.",
)
def sync(repo: str | None, limit: int) -> int:
    """Ask GitHub what became of each output.

    Learns lessons from maintainers' replies. The status is 1 if some could not be read.
    """
    from sandboxd.feedback import syncing

    counts = Counter[str]()
    with _daemon() as daemon, Progress("asking GitHub") as progress:
        for output, finding, problem in syncing.sync(daemon, os.environ, repo, limit):
            counts["could not be read" if problem else finding.verdict] += 1
            progress.doing = f"asking GitHub: {counts.total():,} done"
            if problem:
                say(f"cannot follow {output.url}: {problem}")
            elif (finding.verdict, finding.signals) != (output.verdict, output.signals):
                write_lines(
                    1, [f"{output.url}: {finding.verdict}" + f" ({', '.join(finding.signals)})" * bool(finding.signals)]
                )
    say(", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())) or _NOTHING)
    return EXIT_TROUBLE if counts["could not be read"] else 0


@click.group()
def lessons() -> None:
    """List and edit what a workflow's next prompt says of its earlier runs."""


@lessons.command("list")
@_repo_option()
@_workflow_option()
@_json
@click.option("--as-prompt", is_flag=True, help="Print one workflow's as its prompt has them.")
def list_lessons(repo: str | None, workflow: str | None, as_json: bool, as_prompt: bool) -> None:
    """List lessons, newest first."""
    from sandboxd.feedback import lessons, views

    if as_prompt and not (repo and workflow):
        raise Refusal("--as-prompt is for one workflow; add --repo and --workflow")
    with _daemon() as daemon:
        found = lessons.listing(daemon, repo, workflow)
    if as_json:
        _print_json(found)
    elif found:
        write_lines(1, lessons.section(found).split("\n") if as_prompt else views.lesson_lines(found))
    else:
        say("there are no lessons; `sandboxd outcomes sync` learns them, and `sandboxd lessons add` takes yours")


@lessons.command()
@_repo_option(required=True)
@_workflow_option(required=True)
@click.argument("text")
def add(repo: str, workflow: str, text: str) -> None:
    """Give a workflow a lesson, and print its id."""
    from sandboxd.feedback import asking, lessons

    author = ""
    with suppress(KeyError, OSError):
        author = asking.name(os.environ.get("GITHUB_ACTOR") or getpass.getuser())
    with _daemon() as daemon:
        write_lines(1, [lessons.add(daemon, repo, workflow, text, author).id])


@lessons.command()
@click.argument("lesson_id", metavar="ID")
@click.argument("text")
def edit(lesson_id: str, text: str) -> None:
    """Replace a lesson's text. No later sync changes it."""
    from sandboxd.feedback import lessons

    with _daemon() as daemon:
        lessons.edit(daemon, lesson_id, text)


@lessons.command()
@click.argument("lesson_ids", metavar="ID...", nargs=-1, required=True)
def delete(lesson_ids: tuple[str, ...]) -> None:
    """Delete lessons. No later sync brings them back."""
    from sandboxd.feedback import lessons

    with _daemon() as daemon:
        for each in lesson_ids:
            lessons.delete(daemon, each)


COMMANDS: list[click.Command] = [outcomes, lessons]

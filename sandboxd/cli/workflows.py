"""`sandboxd compile`, `workflow` and `stage`. Each command imports its own code."""

import importlib
import json
import os
from typing import Any

import click

from sandboxd.cli.output import write_lines
from sandboxd.cli.progress import Progress

_STAGES = "admit activate prepare agent detect apply conclude".split()
_engine = click.option(
    "--engine", type=click.Choice(["copilot", "claude", "codex", "gemini"]), help="Use this agent, not the workflow's."
)
_model = click.option("--model", metavar="NAME", help="Use this model, not the workflow's.")


@click.command("compile")
@click.argument("files", nargs=-1, metavar="[FILE...]")
@click.option("--check", is_flag=True, help="Write nothing. The status is 1 if a lock file is missing or stale.")
@click.option("--explain", is_flag=True, help="Write nothing. Print each stage's parts, permissions and artifacts.")
def compile_workflows(files: tuple[str, ...], check: bool, explain: bool) -> int:
    """Compile Markdown workflows for GitHub Actions.

    Writes NAME.lock.yml beside each FILE. Default: those in .github/workflows.
    """
    from sandboxd.workflows.compiling import compile_files

    with Progress("compiling"):
        return compile_files(files, check, explain)


@click.group()
def workflow() -> None:
    """Write a new Markdown workflow, or try one on this machine."""


@workflow.command()
@click.argument("file")
@click.option("--event", metavar="FILE", help="The event's JSON. Default: a run started by hand.")
@click.option("--event-name", metavar="NAME", help="Such as issues. Default: worked out from the event.")
@click.option("--input", "inputs", multiple=True, metavar="NAME=VALUE", help="An input of a run started by hand.")
@click.option("--apply", is_flag=True, help="Make the writes. Default: preview them.")
@click.option("--task", metavar="TEXT", help="What to do: the input `task` if there is one, or added to the prompt.")
@_engine
@_model
def run(
    file: str, event: str | None, event_name: str | None, inputs: tuple[str, ...], apply: bool, **chosen: str | None
) -> int:
    """Run a workflow's stages here, on a copy of this checkout. FILE is its Markdown."""
    from sandboxd.workflows.local import run_here

    return run_here(file, event, event_name, inputs, apply, **chosen)


@workflow.command("eval")
@click.argument("file")
@click.option(
    "--events", "places", multiple=True, metavar="FILE|DIR", help="Events to replay. Default: those of `workflow run`."
)
@click.option(
    "--against", metavar="COMMIT", help="The baseline. Default: HEAD; with --engine or --model, FILE as it is."
)
@_engine
@_model
@click.option(
    "--allow-secret", "allowed", multiple=True, metavar="NAME", help="Lend this secret to your steps and tools."
)
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=20,
    show_default=True,
    help="Replay the newest N events.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 100),
    metavar="N",
    default=1,
    show_default=True,
    help="Run each event N times on each side.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON, with every finding.")
def evaluate(file: str, engine: str | None, model: str | None, **options: Any) -> int:
    """Compare two prompts or models on stored events.

    Replays each event on both sides, with no writes, and prints their scores and cost.
    """
    from sandboxd.workflows.choice import Choice
    from sandboxd.workflows.local.replaying import evaluate

    return evaluate(file, Choice(engine, model), **options)


@workflow.command()
@click.argument("name")
def new(name: str) -> None:
    """Write .github/workflows/NAME.md, to start from."""
    from sandboxd.workflows.starter import write_starter

    write_starter(name)


@workflow.command()
def schema() -> None:
    """Print the frontmatter's JSON Schema, for editors."""
    from sandboxd.workflows.schema import json_schema

    write_lines(1, json.dumps(json_schema(), indent=2).splitlines())


@click.command(hidden=True)
@click.argument("name", type=click.Choice(_STAGES))
def stage(name: str) -> int:
    """Run one stage of a workflow. Lock files call this."""
    from sandboxd.workflows.job import Job

    status: int = importlib.import_module(f"sandboxd.workflows.stages.{name}").run(Job(os.environ))
    return status


COMMANDS = [compile_workflows, workflow, stage]

"""Every command, as click sees it."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from sandboxd import __version__
from sandboxd.cli import console, forensics, leases, operating, outcomes, sections, views, workflows
from sandboxd.cli.arguments import run_argument
from sandboxd.cli.client import Daemon
from sandboxd.cli.enclave import enclave
from sandboxd.cli.options import OPTIONS
from sandboxd.cli.output import reaches_actions_log, say, write_all, write_lines
from sandboxd.cli.outputs import outputs
from sandboxd.cli.progress import Progress
from sandboxd.cli.summary import describe_changes
from sandboxd.errors import EXIT_FAILED
from sandboxd.policy.registries import FAMILIES


def dispatch() -> None:
    if "_SANDBOXD_COMPLETE" in os.environ:
        from sandboxd.cli.completion import teach

        teach(sandboxd)
    try:
        sys.exit(sandboxd.main(prog_name="sandboxd", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(EXIT_FAILED)
    except click.Abort:
        raise KeyboardInterrupt from None


@click.group(
    cls=sections.Main,
    commands=[
        *(each for part in (operating, forensics, workflows, outcomes, leases, console) for each in part.COMMANDS),
        outputs,
        enclave,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def sandboxd() -> None:
    """Run AI coding agents with all of this machine's tools and none of its secrets.

    \b
    Try:  sandboxd run -- make test
          sandboxd run --help
    RUN is a run's id, which `sandboxd ps --all` lists.
    """


def _run_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(OPTIONS.values()):
        shape: dict[str, Any] = (
            {"is_flag": True} if option.kind == "flag" else {"multiple": True, "metavar": option.metavar}
        )
        command = click.option(f"--{option.name}", help=option.help, **shape)(command)
    return command


@sandboxd.command(cls=sections.Run, context_settings={"allow_interspersed_args": False})
@_run_options
@click.argument("command", nargs=-1, metavar="-- COMMAND [ARG...]")
def run(command: tuple[str, ...], **values: Any) -> None:
    """Run a command in a jail.

    It sees this machine read-only, without homes or credentials, and works on a copy of the current directory. The
    exit status is the command's, or 124 for a timeout, or 125 if sandboxd refuses or fails.

    \b
      sandboxd run -- make test
      sandboxd run --allow-domains python --stage -- ./upgrade-dependencies
      sandboxd run --llm anthropic --max-ai-credits 200 -- claude -p "fix it"
    """
    from sandboxd.cli.run import run

    if not command and not values["dry_run"]:
        raise click.UsageError("give a command, as in: sandboxd run -- make test")
    settings = {
        name.replace("_", "-"): [""] if value is True else list(value) for name, value in values.items() if value
    }
    os._exit(run(settings, list(command) or ["true"]))


@sandboxd.command()
@click.option("-a", "--all", "ended_too", is_flag=True, help="Include runs that have ended.")
@click.option(
    "-n", "--limit", type=click.IntRange(1, 1000), metavar="N", default=100, show_default=True, help="List this many."
)
@click.option("--json", "as_json", is_flag=True, help="Print each run's result.json, in one array.")
def ps(ended_too: bool, limit: int, as_json: bool) -> None:
    """List your runs, newest first."""
    with closing(Daemon()) as daemon:
        runs = daemon.call("GET", f"/v1/runs?all={int(ended_too)}&limit={limit}")
    write_lines(1, json.dumps(runs, indent=2).splitlines() if as_json else views.run_lines(runs))


@sandboxd.command()
@run_argument
@click.option("--grace", type=click.FloatRange(0, 3600), metavar="SECONDS", help="From SIGTERM to SIGKILL. Default: 2.")
def stop(path: str, grace: float | None) -> None:
    """End a run. Its changes are applied, as at any other end."""
    with closing(Daemon()) as daemon, Progress("waiting for the run to end"):
        result = daemon.call("POST", f"{path}/stop", {} if grace is None else {"grace": grace})
    say(f"run {result['id']} has ended: {result['reason']}, status {result['exit_status']}")


@sandboxd.command()
@run_argument
def suggest(path: str) -> None:
    """Print the smallest policy that covers what a run tried to reach.

    Save it, read it, and give it to `run --policy`.
    """
    from sandboxd.cli.suggest import MAY_MATTER, Attempts, policy_lines

    attempts = Attempts()
    with closing(Daemon()) as daemon:
        run = daemon.call("GET", path)
        with Progress("reading the record"), daemon.open("GET", f"{path}/events") as events:
            for line in events:
                if line.endswith(b"\n") and MAY_MATTER.search(line):
                    attempts.add(json.loads(line))
        lists, learnt = _ecosystems(daemon, run["workspace"], attempts.policy.get("mount", []))
    write_lines(1, policy_lines(run["id"], attempts, lists, learnt))


@sandboxd.command()
@click.argument("ecosystem_names", nargs=-1, metavar="[NAME...]")
@click.option("--refresh", is_flag=True, help="Ask the package managers again.")
def ecosystems(ecosystem_names: tuple[str, ...], refresh: bool) -> None:
    """List the hosts that names such as `python` stand for in --allow-domains."""
    with closing(Daemon()) as daemon:
        lists = _ecosystems(daemon, ".", [], refresh)[0]
    if unknown := [name for name in ecosystem_names if name not in lists]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(lists)}")
    write_lines(1, [f"{name}: {' '.join(lists[name])}" for name in ecosystem_names or lists])


def _ecosystems(
    daemon: Daemon, workspace: str, mounts: list[str], refresh: bool = False
) -> tuple[dict[str, list[str]], list[str]]:
    """Each name's rules, and those among them that were learnt."""
    from sandboxd.cli.registries import registries, writable_places

    untrusted = writable_places(workspace, mounts)
    lists, learnt = daemon.call("GET", "/v1/ecosystems"), registries(set(FAMILIES.values()), untrusted, refresh)
    for name, family in FAMILIES.items():
        lists[name] += learnt[family]["hosts"]
    return lists, [rule for registry in learnt.values() for rule in registry["hosts"]]


@sandboxd.command()
@run_argument
def diff(path: str) -> None:
    """Show the changes that a run left waiting.

    They wait after `run --stage`, or when they could not be applied. `sandboxd ps --all` marks such runs.
    """
    # On a screen, what the agent wrote must not be able to hide other lines.
    is_for_eyes = os.isatty(1) or reaches_actions_log(1)
    with closing(Daemon()) as daemon, Progress("comparing"), daemon.open("GET", f"{path}/diff") as patch:
        while lines := patch.readlines(1 << 20):
            if is_for_eyes:
                write_lines(1, [line[:-1].decode(errors="backslashreplace").expandtabs() for line in lines])
            else:
                write_all(1, b"".join(lines))


@sandboxd.command()
@run_argument
@click.option("--force", is_flag=True, help="Overwrite what the host has changed since the run began.")
def apply(path: str, force: bool) -> int:
    """Apply the changes that a run left waiting."""
    with closing(Daemon()) as daemon, Progress("applying the changes"):
        result = daemon.call("POST", f"{path}/apply", {"force": force})
    say(*describe_changes(result))
    return 0 if all(tree["state"] == "applied" for tree in result["changes"]) else EXIT_FAILED


@sandboxd.command()
@run_argument
def discard(path: str) -> None:
    """Drop the changes that a run left waiting."""
    with closing(Daemon()) as daemon, Progress("discarding the changes"):
        say(*describe_changes(daemon.call("POST", f"{path}/discard")))


@sandboxd.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and runs at Tab.

    The installer puts it in place. Without that, add one line to your shell's file:

    \b
      ~/.bashrc                   eval "$(sandboxd completion bash)"
      ~/.zshrc, after compinit    eval "$(sandboxd completion zsh)"
      ~/.config/fish/config.fish  sandboxd completion fish | source
    """
    from sandboxd.cli.completion import script

    write_all(1, script(sandboxd, shell).encode())

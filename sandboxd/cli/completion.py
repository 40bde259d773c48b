"""What a shell offers at Tab. click knows the commands, flags and choices; this adds values, by their metavar."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import get_args

import click
from click.shell_completion import CompletionItem, get_completion_class

from sandboxd.cli.client import Daemon
from sandboxd.cli.deadline import deadline
from sandboxd.cli.views import state_of
from sandboxd.errors import Refusal

VARIABLE = "_SANDBOXD_COMPLETE"
DAEMON_SECONDS = 2
MAX_RUNS = 30

Offers = list[CompletionItem[str]]
_Source = Callable[[click.Context, str], Offers]


def script(command: click.Command, shell: str) -> str:
    dialect = get_completion_class(shell)
    assert dialect
    return dialect(command, {}, "sandboxd", VARIABLE).source()


def teach(command: click.Command) -> None:
    """Only for a process that completes: it replaces the types that would check the values."""
    for parameter in command.params:
        shown = parameter.metavar or parameter.human_readable_name
        if source := _BY_NAME.get(parameter.name) or _BY_METAVAR.get(shown):
            parameter.type, parameter.callback = _Offering(source), None
    for each in command.commands.values() if isinstance(command, click.Group) else ():
        teach(each)


class _Offering(click.types.StringParamType):
    def __init__(self, source: _Source) -> None:
        self._source = source

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Offers:
        return self._source(ctx, incomplete)


def _files(_context: click.Context, typed: str) -> Offers:
    return [CompletionItem(typed, "file")]


def _directories(_context: click.Context, typed: str) -> Offers:
    return [CompletionItem(typed, "dir")]


def _among(words: Iterable[str], typed: str) -> Offers:
    """Completes the last part of a list with commas."""
    earlier, comma, last = typed.rpartition(",")
    return [CompletionItem(earlier + comma + word) for word in words if word.startswith(last)]


def _runs(context: click.Context, typed: str) -> Offers:
    """Those that the command can act on. Tab starts no private daemon, and prints no error."""
    wanted = {"stop": "running", **dict.fromkeys(("diff", "apply", "discard"), "waiting")}.get(context.info_name or "")
    with suppress(Refusal, OSError), deadline(DAEMON_SECONDS), closing(Daemon(may_be_private=False)) as daemon:
        states = {run["id"]: state_of(run) for run in daemon.call("GET", "/v1/runs?all=1&limit=200")}
        found = [run for run, state in states.items() if run.startswith(typed) and (wanted or "") in state]
        return [CompletionItem(run, help=states[run]) for run in found[:MAX_RUNS]]
    return []


def _runs_or_files(context: click.Context, typed: str) -> Offers:
    return _runs(context, typed) or _files(context, typed)


def _command(context: click.Context, typed: str) -> Offers:
    if context.params.get("command") or "/" in typed:
        return _files(context, typed)
    programs: set[str] = set()
    for directory in os.get_exec_path():
        with suppress(OSError):
            programs.update(name for name in os.listdir(directory) if name.startswith(typed) and name.isprintable())
    return [CompletionItem(name) for name in sorted(programs)]


def _ecosystems(_context: click.Context, typed: str) -> Offers:
    from sandboxd.policy.ecosystem_hosts import HOSTS

    return _among(HOSTS, typed)


def _providers(_context: click.Context, typed: str) -> Offers:
    from proxy.llm.providers import PROVIDERS

    return _among(PROVIDERS, typed)


def _provider_tools(_context: click.Context, typed: str) -> Offers:
    from proxy.llm.policy import ProviderTool

    return _among(get_args(ProviderTool), typed)


_BY_NAME: dict[str | None, _Source] = {
    "command": _command,
    "allow_domains": _ecosystems,
    "block_domains": _ecosystems,
    "ecosystem_names": _ecosystems,
    "llm": _providers,
    "allow_provider_tools": _provider_tools,
    "if_held": lambda _, typed: _among(("wait", "skip"), typed),
    **dict.fromkeys(("env", "exclude_env"), lambda _, typed: _among(sorted(os.environ), typed)),
    **dict.fromkeys(("mount", "proposals", "places", "files", "key", "schema", "output"), _files),
}
_BY_METAVAR: dict[str, _Source] = {
    "FILE": _files,
    "PATH": _files,
    "DIR": _directories,
    "AUDIT_DIR": _directories,
    "RUN": _runs,
    "RUN|EVENTS_FILE": _runs_or_files,
}

"""`awf logs`, as click sees it."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import click
from click.core import ParameterSource

from sandboxd.awf.logs import reports, sources
from sandboxd.awf.logs.writing import MANIFEST
from sandboxd.cli.output import say, write_all, write_lines
from sandboxd.cli.views import inert_json
from sandboxd.errors import Refusal, explain

EXIT_FAILED = 1  # AWF's, for a mistake in usage too
_BATCH = 1000
_REPORTS = ("pretty", "markdown", "json")


def dispatch(arguments: list[str]) -> int:
    try:
        return int(logs.main(arguments, prog_name="awf logs", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
    except click.Abort:
        return 130
    except (Refusal, OSError) as error:
        say(explain(error))
    return EXIT_FAILED


def _reading(formats: tuple[str, ...], default: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    form = click.option(
        "--format", "form", type=click.Choice(formats, False), default=default, help=f"Default: {default}."
    )
    source = click.option(
        "--source", metavar="DIR|running", help="Default: your run that is going, or else the newest logs."
    )
    return lambda command: form(source(command))


def _inherited(name: str) -> Any:
    """AWF takes these options before the subcommand's name as well."""
    context = click.get_current_context()
    is_given = (each for each in (context, context.find_root()) if _is_given(each, name))
    return next(is_given, context).params[name]


def _is_given(context: click.Context, name: str) -> bool:
    return context.get_parameter_source(name) is ParameterSource.COMMANDLINE


def _print(lines: Iterable[str], form: str, at_once: bool = False) -> None:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1 if at_once else _BATCH)):
        if form == "json":
            write_all(1, b"".join(inert_json(line.encode()) for line in batch))
        else:
            write_lines(1, batch)


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@_reading(("pretty", "raw", "json"), "pretty")
@click.option("-f", "--follow", is_flag=True, help="Keep printing.")
@click.option("--list", "is_listing", is_flag=True, help="List the logs that can be read.")
@click.option("--with-pid", is_flag=True, help="Accepted; these logs name no process.")
def logs(form: str, source: str | None, follow: bool, is_listing: bool, with_pid: bool) -> None:
    """Print the firewall's log of requests."""
    if click.get_current_context().invoked_subcommand:
        return
    if is_listing:
        write_lines(1, sources.listing())
        return
    if with_pid:
        say("these logs name no process; `sandboxd logs RUN --type network.asked` shows who asked for each host")
    chosen = sources.choose(source, follow)
    as_line = reports.json_line if form == "json" else reports.pretty_line
    _print(filter(None, chosen.lines(follow)) if form == "raw" else map(as_line, chosen.requests(follow)), form, follow)


def _print_statistics() -> None:
    chosen, form = sources.choose(_inherited("source")), _report_format()
    counted = reports.Statistics(chosen.audited(), chosen.manifest())
    _print({"json": counted.json, "markdown": counted.markdown, "pretty": counted.pretty}[form](), form)


def _report_format() -> str:
    if (form := _inherited("form")) not in _REPORTS:
        raise Refusal(f"a report has no format {form}; choose one of {', '.join(_REPORTS)}")
    return str(form)


@logs.command()
@_reading(_REPORTS, "pretty")
def stats(**_: object) -> None:
    """Count the requests, by domain and by rule."""
    _print_statistics()


@logs.command()
@_reading(_REPORTS, "markdown")
def summary(**_: object) -> None:
    """The same counts, for a job's summary."""
    _print_statistics()


@logs.command()
@_reading(_REPORTS, "pretty")
@click.option("--rule", "rule_id", metavar="ID", help="Only what this rule decided.")
@click.option("--domain", metavar="TEXT", default="", help="Only domains that hold this text.")
@click.option("--decision", type=click.Choice(["allowed", "denied"], False), help="Only what was allowed, or denied.")
def audit(rule_id: str | None, domain: str, decision: str | None, **_: object) -> None:
    """Show which rule decided each request."""
    chosen, form = sources.choose(_inherited("source")), _report_format()
    requests = chosen.audited()
    if not (first := next(requests, None)):
        raise Refusal(f"the logs of {chosen} have no entries")
    if not (manifest := chosen.manifest()):
        raise Refusal(f"no {MANIFEST} is in or beside {chosen}; set AWF_AUDIT_DIR to the run's --audit-dir")
    if rule_id and rule_id not in (known := [*(rule.id for rule in manifest.rules), "unknown"]):
        say(f"the manifest has no rule {rule_id}; it has {', '.join(known[:-1])}")
    entries = (
        (request, rule)
        for request, rule in reports.explained(chain([first], requests), manifest)
        if rule_id in (None, rule.id)
        and domain.lower() in request.domain
        and decision in (None, "allowed" if request.is_allowed else "denied")
    )
    _print(reports.audit_json(entries) if form == "json" else reports.audit_text(entries, manifest, form), form)

"""The commands that read a run's record. Each imports its own code, which other commands need not wait for."""

import os
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING

import click

from sandboxd.cli import views
from sandboxd.cli.client import Daemon
from sandboxd.cli.output import reaches_actions_log, say, write_all, write_lines
from sandboxd.cli.progress import Progress
from sandboxd.errors import Refusal

if TYPE_CHECKING:
    from sandboxd.cli.filters import Filter

EXIT_UNVERIFIED = 1
_source = click.argument("source", metavar="RUN|EVENTS_FILE")


def _listed(values: tuple[str, ...]) -> list[str]:
    return [name for value in values for part in value.lower().split(",") if (name := part.strip(" .*"))]


@click.command()
@_source
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "squid"], False),
    help="Default: text. With squid, requests as lines of an access log.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the lines of events.jsonl itself, as --format json does.")
@click.option("--transcripts", "part", flag_value="transcripts", help="Print transcripts.jsonl instead.")
@click.option("--proposals", "part", flag_value="proposals", help="Print proposals.jsonl instead.")
@click.option("--type", "types", multiple=True, metavar="A,B", help="Types or families, as in llm.call,network.")
@click.option("--verdict", type=click.Choice(["allowed", "denied"], False), help="Only what was allowed, or denied.")
@click.option("--host", "hosts", multiple=True, metavar="A,B", help="These hosts and their subdomains.")
@click.option("--since", metavar="TIME", help="14:05:30 or 2026-03-01T14:05, in UTC, or 10m for that long ago.")
@click.option("--until", metavar="TIME", help="The same forms as --since.")
@click.option("--grep", metavar="TEXT", help="Events that hold this text, in either case.")
def logs(
    source: str,
    follow: bool,
    form: str | None,
    as_json: bool,
    part: str | None,
    types: tuple[str, ...],
    verdict: str | None,
    hosts: tuple[str, ...],
    since: str | None,
    until: str | None,
    grep: str | None,
) -> None:
    """Print a run's record."""
    from sandboxd.cli.filters import Filter, parse_time
    from sandboxd.cli.sources import batches, is_stream, open_lines, parse_event

    times = parse_time("--since", since), parse_time("--until", until)
    wanted = Filter(_listed(types), verdict, _listed(hosts), *times, grep)
    if wanted and part:
        raise Refusal(f"filters select events; leave them out with --{part}")
    if form not in (None, "json") and (as_json or part):
        raise Refusal(f"--{part or 'json'} prints JSON; leave it out, or --format {form}")
    if form == "squid":
        _print_requests(source, follow, wanted)
        return
    is_raw, is_for_eyes = as_json or form == "json" or bool(part), os.isatty(1) or reaches_actions_log(1)
    total = shown = unreadable = 0
    with open_lines(source, part or "events", follow) as every:
        for lines in batches(every, at_once=follow or is_stream(source)):
            total += len(lines)
            if wanted or not is_raw:
                events = [(line, event) for line in lines if (event := parse_event(line))]
                unreadable += len(lines) - len(events)
                events = [each for each in events if wanted.passes(each[1])] if wanted else events
                lines = [line for line, _ in events]
            if is_raw:
                write_all(1, b"".join(map(views.inert_json, lines) if is_for_eyes else lines))
            else:
                write_lines(1, [views.event_line(event) for _, event in events])
            shown += len(lines)
    if unreadable:
        say(f"{unreadable:,} of {total:,} lines are not events; `sandboxd verify` names the first")
    elif wanted and not shown:
        say(f"none of the {total:,} events matches")


def _print_requests(source: str, follow: bool, wanted: "Filter") -> None:
    from sandboxd.awf.logs.access import requests_in
    from sandboxd.cli.sources import batches, is_stream, open_lines, parse_event

    with open_lines(source, follow=follow) as lines:
        events = filter(None, map(parse_event, lines))
        if not (first := next(events, None)):
            raise Refusal(f"{source} holds no events; give a run's id or its events.jsonl")
        requests = requests_in(chain([first], events), wanted.passes)
        for batch in batches((each.squid_line() for each in requests), at_once=follow or is_stream(source)):
            write_lines(1, batch)


@click.command()
@_source
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "markdown", "json", "html"], False),
    help="Default: by the ending of --output, or else text.",
)
@click.option("-o", "--output", metavar="FILE", help="Write there, not to stdout.")
def report(source: str, form: str | None, output: str | None) -> None:
    """Show a run's alerts, a summary, and one timeline of all that it did."""
    from sandboxd.cli.reports.formats import FORMATS, SUFFIXES
    from sandboxd.cli.reports.gather import gather
    from sandboxd.cli.sources import file_named, open_lines

    if output and os.path.exists(output) and (path := file_named(source)) and os.path.samefile(path, output):
        raise Refusal(f"{output} is the record itself; choose another --output")
    with Progress("reading the record"), open_lines(source) as lines:
        gathered = gather(lines)
    if not gathered.events:
        raise Refusal(f"{source} holds no events; give a run's id or its events.jsonl")
    rendered = FORMATS[form or SUFFIXES.get(os.path.splitext(output or "")[1].lower(), "text")](gathered)
    if output is None or output == "-":
        write_lines(1, rendered)
    elif os.path.islink(output) and not output.startswith("/dev/"):
        raise Refusal(f"{output} is a link, which an agent could have left; remove it, or choose another --output")
    else:
        with open(output, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in rendered)


@click.command()
@_source
@click.option(
    "--key", metavar="KEY|FILE", help="Trust this public key. Default: ask this machine's daemon for its own."
)
@click.option("--run", "run_id", metavar="RUN", help="The run that the file must be the record of.")
def verify(source: str, key: str | None, run_id: str | None) -> int:
    """Check that a record is whole, and as the daemon signed it. The status is 1 if it is not."""
    from sandboxd.cli.sources import file_named
    from sandboxd.cli.verify import read_key, verify_file, verify_run
    from sandboxd.records.verification import Unverified

    key, path = None if key is None else read_key(key), file_named(source)
    if run_id and not path:
        raise Refusal("--run is for checking a file; leave it out with a run's id")
    try:
        with Progress("checking the record"):
            write_lines(1, verify_file(path, key, run_id) if path else verify_run(source, key))
    except Unverified as error:
        write_lines(1, [f"NOT VERIFIED: {error}"])
        return EXIT_UNVERIFIED
    return 0


@click.command()
def key() -> None:
    """Print the public key with which `verify --key` checks this machine's records elsewhere."""
    with closing(Daemon()) as daemon:
        write_lines(1, [daemon.call("GET", "/v1/key")["key"]])


COMMANDS = [logs, report, verify, key]

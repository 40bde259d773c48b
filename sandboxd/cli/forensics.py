"""The commands that read a run's record."""

import json
from contextlib import closing

import click

from sandboxd.cli import views
from sandboxd.cli.arguments import run_argument
from sandboxd.cli.client import Daemon
from sandboxd.cli.output import write_all, write_lines


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--json", "as_json", is_flag=True, help="Print events.jsonl itself.")
@click.option("--transcripts", is_flag=True, help="Print transcripts.jsonl instead.")
def logs(path: str, follow: bool, as_json: bool, transcripts: bool) -> None:
    """Print a run's record."""
    path += f"/{'transcripts' if transcripts else 'events'}?follow={int(follow)}"
    with closing(Daemon()) as daemon, daemon.open("GET", path) as events:
        partial = b""
        while data := events.read1(1 << 20):
            whole, newline, partial = (partial + data).rpartition(b"\n")
            if as_json or transcripts:
                write_all(1, (whole + newline).replace(b"##[", rb"#\u0023["))  # the same JSON, and no workflow command
            else:
                write_lines(1, [views.event_line(json.loads(line)) for line in whole.splitlines()])


COMMANDS = [logs]

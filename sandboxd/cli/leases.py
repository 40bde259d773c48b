"""`sandboxd leases`."""

import json
from contextlib import closing

import click

from sandboxd.cli.client import Daemon
from sandboxd.cli.output import say, write_lines
from sandboxd.cli.views import table


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def leases(as_json: bool) -> None:
    """List your runs that hold a lease, and those that wait in line."""
    with closing(Daemon()) as daemon:
        claimants = daemon.call("GET", "/v1/leases")
    if as_json:
        write_lines(1, json.dumps(claimants, indent=2).splitlines())
    elif claimants:
        keys = "lease", "state", "run", "machine", "since"
        write_lines(1, table([[key.upper() for key in keys], *([each[key] for key in keys] for each in claimants)]))
    else:
        say("none of your runs holds a lease")


COMMANDS: list[click.Command] = [leases]

"""Prints one of the daemon's lists."""

import json
from contextlib import closing

from sandboxd.cli.client import Daemon
from sandboxd.cli.output import say, write_lines
from sandboxd.cli.views import table


def print_listing(path: str, keys: tuple[str, ...], as_json: bool, if_empty: str) -> None:
    with closing(Daemon()) as daemon:
        entries = daemon.call("GET", path)
    if as_json:
        write_lines(1, json.dumps(entries, indent=2).splitlines())
    elif entries:
        rows = ([str(each[key]) for key in keys] for each in entries)
        write_lines(1, table([[key.upper().replace("_", " ") for key in keys], *rows]))
    else:
        say(if_empty)

"""Arguments that several commands take."""

import re
from collections.abc import Callable
from typing import Any

import click


def run_argument(command: Callable[..., Any]) -> Callable[..., Any]:
    def as_path(context: click.Context, parameter: click.Parameter, value: str) -> str:
        if not re.fullmatch(r"[\w-]{1,64}", value, re.ASCII):
            raise click.BadParameter("this is not a run's id; `sandboxd ps --all` lists them")
        return f"/v1/runs/{value}"

    return click.argument("path", metavar="RUN", callback=as_path)(command)

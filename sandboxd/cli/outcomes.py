"""`sandboxd outcomes`."""

import click

COMMANDS: list[click.Command] = []

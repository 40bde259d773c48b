"""`sandboxd console`."""

import click

COMMANDS: list[click.Command] = []

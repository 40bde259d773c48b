"""`sandboxd leases`."""

import click

from sandboxd.cli.listing import print_listing


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def leases(as_json: bool) -> None:
    """List your runs that hold a lease, and those that wait in line."""
    keys = "lease", "state", "run", "machine", "since"
    print_listing("/v1/leases", keys, as_json, "none of your runs holds a lease")


COMMANDS: list[click.Command] = [leases]

"""`sandboxd console`."""

import click


@click.command()
@click.option(
    "--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="Listen here. Default: a free port on 127.0.0.1."
)
@click.option(
    "--host", "names", multiple=True, metavar="NAME", help="A name that browsers reach it by, as via a proxy."
)
@click.option(
    "--repository",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    metavar="DIR",
    help="The checkout whose workflows it can start. Default: this one.",
)
def console(listen: str, names: tuple[str, ...], repository: str) -> None:
    """Serve a web page of your runs, spend, outcomes and approvals. Prints its URL, with the token."""
    from sandboxd.console.keeper import keep

    keep(listen, names, repository)


COMMANDS = [console]

"""The operator's commands."""

import click

from sandboxd.cli.client import DEFAULT_SOCKET, DEFAULT_STATE_DIR


@click.command()
@click.option("--socket", envvar="SANDBOXD_SOCKET", default=DEFAULT_SOCKET, show_default=True, metavar="PATH")
@click.option("--state-dir", envvar="SANDBOXD_STATE_DIR", default=DEFAULT_STATE_DIR, show_default=True, metavar="DIR")
@click.option(
    "--config",
    envvar="SANDBOXD_CONFIG",
    default="",
    metavar="FILE",
    help="Default: /etc/sandboxd/config.yaml, if it exists.",
)
@click.option("--metrics", default="", metavar="HOST:PORT", help="Serve Prometheus metrics and health here.")
def serve(socket: str, state_dir: str, config: str, metrics: str) -> None:
    """Run the daemon, for root and for the group `sandboxd`."""
    from sandboxd.api.daemon import serve_publicly

    serve_publicly(socket, state_dir, config, metrics)


COMMANDS = [serve]

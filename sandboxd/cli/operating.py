"""The operator's commands."""

from contextlib import closing

import click

from sandboxd.cli.client import DEFAULT_SOCKET, DEFAULT_STATE_DIR, Daemon
from sandboxd.cli.output import say, write_lines
from sandboxd.errors import EXIT_FAILED

state_dir_option = click.option(
    "--state-dir",
    envvar="SANDBOXD_STATE_DIR",
    default=DEFAULT_STATE_DIR,
    metavar="DIR",
    help=f"Where the daemon keeps records and scratch space. Default: {DEFAULT_STATE_DIR}.",
)
_config = click.option(
    "--config",
    envvar="SANDBOXD_CONFIG",
    default="",
    metavar="FILE",
    help="The operator's file. Default: /etc/sandboxd/config.yaml, if it exists.",
)


def _seconds(context: click.Context, parameter: click.Parameter, value: str) -> float:
    if value in ("0", "0s"):
        return 0
    from sandboxd.policy.values import Duration

    try:
        return Duration.parse(value).seconds
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.option(
    "--socket",
    envvar="SANDBOXD_SOCKET",
    default=DEFAULT_SOCKET,
    metavar="PATH",
    help=f"Listen here. Default: {DEFAULT_SOCKET}.",
)
@state_dir_option
@_config
@click.option("--metrics", default="", metavar="HOST:PORT", help="Serve Prometheus metrics and health here.")
@click.option(
    "--drain",
    envvar="SANDBOXD_DRAIN",
    default="0",
    metavar="10m",
    callback=_seconds,
    help="On SIGTERM, let live runs finish for this long. Default: end them at once.",
)
def serve(socket: str, state_dir: str, config: str, metrics: str, drain: float) -> None:
    """Run the daemon, for root and for the group `sandboxd`."""
    from sandboxd.api.daemon import serve_publicly

    serve_publicly(socket, state_dir, config, metrics, drain)


@click.command()
def reload() -> None:
    """Have the daemon read the operator's file again.

    That is /etc/sandboxd/config.yaml, or the --config of `serve`. Live runs keep their policy.
    """
    with closing(Daemon(may_be_private=False)) as daemon:
        is_upgraded = daemon.call("POST", "/v1/reload")["upgraded"]
    say("the newly installed version has taken over" if is_upgraded else "the operator's file is in force")


@click.command()
@state_dir_option
@_config
def doctor(state_dir: str, config: str) -> int:
    """Try all that a run needs, and name the fix for what fails."""
    from sandboxd.cli.doctor import examine

    has_failed = False
    for finding in examine(state_dir, config):
        write_lines(1, finding.lines())
        has_failed |= finding.verdict == "FAIL"
    return EXIT_FAILED if has_failed else 0


COMMANDS = [serve, reload, doctor]

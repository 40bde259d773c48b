"""The `awf` command: AWF's flags and config as a policy, run as `sandboxd run` runs one, and as quick to load."""

import os
import sys

from sandboxd.errors import Refusal, explain

EXIT_FAILED = 1


def main() -> None:
    from sandboxd.cli import notice_actions
    from sandboxd.cli.output import say

    notice_actions()
    try:
        status = _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        status = signed_off(130)
    except BrokenPipeError:
        status = 141
    except (Refusal, OSError) as error:
        try:
            say(explain(error))
        finally:
            os._exit(signed_off(EXIT_FAILED))
    os._exit(status)  # a thread may be blocked on stdin


def signed_off(status: int) -> int:
    """gh-aw's later steps look for this line."""
    try:  # noqa: SIM105  contextlib is slow to import
        os.write(2, b"Process exiting with code: %d\n" % status)
    except OSError:
        pass
    return status


def _dispatch(words: list[str]) -> int:
    from sandboxd.cli.output import say, write_lines

    if words[:1] == ["logs"]:
        from sandboxd.awf import logs

        status = logs.main(words[1:])
        sys.stdout.flush()
        return status
    if words[:1] == ["predownload"]:
        say("there are no images to download")
        return 0

    from sandboxd.awf.settings import Settings

    settings = Settings(words)
    if settings.get("--help"):
        from sandboxd.awf.manual import help_lines

        write_lines(1, help_lines())
    elif settings.get("--version"):
        from sandboxd import __version__

        write_lines(1, [f"{__version__} (sandboxd)"])
    else:
        from sandboxd.awf.run import run

        return run(settings)
    return 0

"""`sandboxd run`."""

import os

from sandboxd.api import frames
from sandboxd.cli.attach import Attachment, describe_stdio
from sandboxd.cli.client import Daemon, Refused
from sandboxd.cli.options import Settings, add_to_policy, flag_for
from sandboxd.cli.output import say, write_all, write_lines
from sandboxd.cli.summary import summarise
from sandboxd.errors import EXIT_FAILED, Refusal


def run(settings: Settings, command: list[str]) -> int:
    """Returns the exit status."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a socket must not take the place of a stream that the caller closed
    os.close(fd)
    policy: dict[str, object] = {}
    if "policy" in settings:
        from sandboxd.policy.file import read_policy

        if len(settings["policy"]) > 1:
            raise Refusal("--policy is given twice; a run has one policy file")
        policy = read_policy(settings["policy"][0])
    add_to_policy(policy, settings)
    stdio = describe_stdio()
    request = {"command": [*map(_as_sent, command)], "policy": policy, **_describe_caller(), **stdio}

    daemon = Daemon(("jail", "llm") if policy.get("llm") else ("jail",))
    try:
        if "dry-run" in settings:
            from sandboxd.cli.views import plan_lines

            write_lines(1, plan_lines(daemon.call("POST", "/v1/plans", request)))
            return 0
        attachment = Attachment(daemon, stdio)
        result = attachment.relay(daemon.open("POST", "/v1/runs", request, frames.MEDIA_TYPE))
    except Refused as refusal:
        flag = flag_for(refusal.problem.get("location", []))
        raise Refusal(f"{flag}: {refusal.problem['problem']}" if flag else str(refusal)) from None
    finally:
        daemon.close()

    lines = summarise(result, bool(policy.get("env-all")))
    status: int = result["exit_status"]
    if attachment.has_changed_stdout:
        lines.append(
            "spaces were put into stdout to make workflow commands inert; for exact bytes, redirect it to a file"
        )
    if attachment.output_error:
        lines, status = [attachment.output_error, *lines], status or EXIT_FAILED
    try:
        if lines:
            write_all(2, b"\n" * attachment.ends_mid_line)
            say(*lines)
    except OSError:
        pass  # the status still counts
    return status


def _describe_caller() -> dict[str, object]:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise Refusal("the current directory no longer exists; change to one that does") from None
    os.umask(umask := os.umask(0))
    environment = {_as_sent(name): _as_sent(value) for name, value in os.environ.items()}
    return {"cwd": _as_sent(cwd), "umask": umask, "environment": environment}


def _as_sent(text: str) -> str:
    """The daemon reads text as UTF-8, whatever the caller's locale, so that the same bytes arrive."""
    return text if text.isascii() else os.fsencode(text).decode(errors="surrogateescape")

"""`awf -- COMMAND`."""

from __future__ import annotations

import os
import re
import signal

from sandboxd.api import frames
from sandboxd.awf import EXIT_FAILED, signed_off
from sandboxd.awf.call import Call
from sandboxd.awf.logs import Logs
from sandboxd.awf.models import KEYS
from sandboxd.awf.scribe import Scribe
from sandboxd.awf.table import SETTINGS
from sandboxd.awf.translation import command, translate
from sandboxd.cli.attach import Attachment, describe_stdio
from sandboxd.cli.client import Refused
from sandboxd.cli.options import OPTIONS
from sandboxd.cli.output import say, write_all
from sandboxd.cli.run import conclude, daemon_for, fill_closed_streams, make_request, print_plan
from sandboxd.cli.summary import summarise
from sandboxd.errors import EXIT_FAILED as SANDBOXD_FAILED
from sandboxd.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandboxd.awf.settings import Settings

_STOPPING = (signal.SIGINT, signal.SIGTERM)


def run(settings: Settings) -> int:
    fill_closed_streams()
    settings.complete(os.environ)
    call = Call(settings, dict(os.environ))
    words = command(call)
    try:
        translate(call)
        if call.warnings:
            say(*call.warnings)
        return _carry_out(call, words)
    except Refused as refusal:
        raise _located(refusal, settings) from None
    finally:
        for directory in call.scratch:
            import shutil

            shutil.rmtree(directory, ignore_errors=True)


def _carry_out(call: Call, words: list[str]) -> int:
    settings, policy, logs = call.settings, call.policy, None
    directories = settings.get("logging.proxyLogsDir"), settings.get("logging.auditDir")
    if not settings.get("--dry-run"):
        logs = Logs(*directories, policy["workspace"], policy["mount"])
        call.put("hide", logs.hidden)
    stdio = _describe_stdio(settings.get("container.tty"))
    request = make_request(words, policy, call.environment, stdio)
    daemon = daemon_for(policy)
    try:
        if not logs:
            print_plan(daemon, request)
            return 0
        attachment = Attachment(daemon, stdio, stops_on=_STOPPING)
        scribe = Scribe(logs, daemon, attachment)
        try:
            result = attachment.run(request, frames.WITH_RECORD)
        finally:
            problems = scribe.finish()
    finally:
        daemon.close()

    status = result["exit_status"]
    if attachment.stopped_by:
        status = 128 + attachment.stopped_by
    elif (status == SANDBOXD_FAILED and _is_our_failure(result)) or (problems and not status):
        status = EXIT_FAILED
    lines = [*map(_respelled, summarise(result, bool(policy.get("env-all")))), *problems]
    status = conclude(attachment, lines, status, EXIT_FAILED)
    try:  # noqa: SIM105
        write_all(2, b"\n" * attachment.ends_mid_line)
    except OSError:
        pass
    return signed_off(status)


def _is_our_failure(result: dict[str, Any]) -> bool:
    return result["reason"] != "exited" or any(tree["state"] in ("conflict", "failed") for tree in result["changes"])


def _describe_stdio(wants_terminal: bool) -> dict[str, Any]:
    """As in AWF, only --tty gives a terminal, and stdin is left alone unless someone is typing there."""
    stdio = describe_stdio()
    if not wants_terminal:
        return stdio | {"stdin": False, "terminal": [], "window": None}
    is_typed = "stdin" in stdio["terminal"]
    terminal = ["stdout", "stderr", *["stdin"] * is_typed]
    return stdio | {"stdin": is_typed, "terminal": terminal, "window": stdio["window"] or {"rows": 24, "columns": 120}}


def _located(refusal: Refused, settings: Settings) -> Refusal:
    """Names the flags or keys that could have set what the daemon refused."""
    key = ".".join(part for part in refusal.problem.get("location", [])[1:] if isinstance(part, str))
    origins = [
        settings.origins[setting.name]
        for setting in SETTINGS
        if setting.name in settings.origins and setting.target and f"{key}.".startswith(f"{setting.target}.")
    ]
    return Refusal(f"{' or '.join(origins)}: {refusal.problem['problem']}" if origins else _respelled(str(refusal)))


def _respelled(advice: str) -> str:
    """With the flags of `sandboxd run` as `awf` spells them."""

    def respell(found: re.Match[str]) -> str:
        if (option := OPTIONS.get(found[1])) and not any(found[0] in setting.flags for setting in SETTINGS):
            for setting in SETTINGS:
                if setting.spelling is not None and setting.target == option.key != "":
                    return setting.flags[-1] if setting.flags else setting.key
        return found[0]

    if "--" not in advice:
        return advice
    for provider, names in KEYS.items():
        advice = advice.replace(f"it: --llm {provider}", f"it: a key in {names[0]}")
    advice = advice.replace("--host-gateway-ports", "--enable-host-access --allow-host-ports")
    return re.sub(r"(?<![\w-])--([a-z-]+)", respell, advice)

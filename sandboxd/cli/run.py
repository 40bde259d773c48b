"""`sandboxd run`."""

import os

from sandboxd.cli.attach import Attachment, describe_stdio
from sandboxd.cli.client import Daemon, Refused
from sandboxd.cli.options import Settings, add_to_policy, flag_for, hides_a_value
from sandboxd.cli.output import say, write_all, write_lines
from sandboxd.cli.summary import summarise
from sandboxd.errors import EXIT_FAILED, Refusal
from sandboxd.policy.registries import families_in


def run(settings: Settings, command: list[str]) -> int:
    """Returns the exit status."""
    fill_closed_streams()
    if len(settings.get("policy", ())) > 1:
        raise Refusal("--policy is given twice; a run has one policy file")
    daemon = attachment = None
    in_file: dict[str, object] = {}
    try:
        policy = _read_file(settings) if "policy" in settings else {}
        in_file = {key: dict(value) if isinstance(value, dict) else value for key, value in policy.items()}
        add_to_policy(policy, settings)
        stdio = describe_stdio()
        request = make_request(command, policy, dict(os.environ), stdio)
        if "safe-outputs" in policy:
            from sandboxd.outputs.policy_file import describe_trigger, read_outputs_policy

            read_outputs_policy(settings["policy"][0])  # for the line of any mistake
            request["trigger"] = describe_trigger(os.environ)
        daemon = daemon_for(policy)
        _add_registries(request, policy)
        if "dry-run" in settings:
            print_plan(daemon, request)
            return 0
        if lease := policy.get("lease"):
            from sandboxd.cli.waiting import announce_wait

            announce_wait(daemon, lease)
        attachment = Attachment(daemon, stdio)
        result = attachment.run(request)
    except Exception as error:
        if "policy" in settings and not (attachment and attachment.run_id):
            _check_file(settings["policy"][0])  # a mistake there may be the cause of anything above
        if isinstance(error, Refused):
            raise _located(error, settings, in_file) from None
        raise
    finally:
        if daemon:
            daemon.close()

    lines = summarise(result, bool(policy.get("env-all")), policy.get("audit-dir"))
    return conclude(attachment, lines, result["exit_status"])


def _read_file(settings: Settings) -> dict[str, object]:
    """The daemon checks what it is sent, and loading the model here would take as long as a whole run."""
    from sandboxd.policy.file import read_policy
    from sandboxd.policy.locations import TOOL_KEYS

    path = settings["policy"][0]
    policy = read_policy(path, checks=not os.path.isfile(path))  # a pipe cannot be read again
    if hides_a_value(settings, policy):
        _check_file(path)
    if not policy.keys().isdisjoint(TOOL_KEYS):
        from sandboxd.policy.tool_file import spells_out_a_secret

        if spells_out_a_secret(policy):
            settings.setdefault("hide", []).append(os.path.abspath(path))
    return policy


def _check_file(path: str) -> None:
    from sandboxd.policy.file import read_policy

    if os.path.isfile(path):
        read_policy(path)


def _add_registries(request: dict[str, object], policy: dict[str, object]) -> None:
    network: dict[str, list[str]] = policy.get("network") or {}  # type: ignore[assignment]
    networks = [network, *(tool.get("network", {}) for tool in _tools(policy))]
    if families := families_in(*(each.get(key, []) for each in networks for key in ("allowed", "blocked"))):
        from sandboxd.cli.registries import registries, writable_places

        if proxy := network.get("upstream-proxy"):  # for asking a mirror; the request has the caller's own
            os.environ.update(dict.fromkeys(("http_proxy", "https_proxy"), str(proxy)))
        mounts: list[str] = policy.get("mount") or []  # type: ignore[assignment]
        mounts = [*mounts, *(mount for tool in _tools(policy) for mount in tool.get("mounts", ()))]
        request["registries"] = registries(families, writable_places(str(policy.get("workspace") or "."), mounts))


def fill_closed_streams() -> None:
    """A socket must not take the place of a stream that the caller closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def make_request(
    command: list[str], policy: dict[str, object], environment: dict[str, str], stdio: dict[str, object]
) -> dict[str, object]:
    os.umask(umask := os.umask(0))
    return {
        "command": [*map(_as_sent, command)],
        "policy": policy,
        "cwd": _as_sent(current_directory()),
        "umask": umask,
        "environment": {_as_sent(name): _as_sent(value) for name, value in environment.items()},
        **stdio,
    }


def current_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Refusal("the current directory no longer exists; change to one that does") from None


def daemon_for(policy: dict[str, object]) -> Daemon:
    network: dict[str, object] = policy.get("network") or {}  # type: ignore[assignment]
    needs = {
        "tools": _tools(policy) or policy.get("tools") or policy.get("enclaves"),
        "outputs": "safe-outputs" in policy,
        "jail": True,
        "llm": policy.get("llm"),
        "inspection": policy.get("credentials") or network.get("allow-urls"),
    }
    return Daemon(tuple(need for need, is_needed in needs.items() if is_needed))


def _tools(policy: dict[str, object]) -> list[dict[str, dict[str, list[str]]]]:
    return [tool for key in ("mcp-servers", "mcp-scripts") for tool in policy.get(key, {}).values()]  # type: ignore[attr-defined]


def print_plan(daemon: Daemon, request: dict[str, object]) -> None:
    from sandboxd.cli.views import plan_lines

    write_lines(1, plan_lines(daemon.call("POST", "/v1/plans", request)))


def conclude(attachment: Attachment, lines: list[str], status: int, failure: int = EXIT_FAILED) -> int:
    """Prints the summary, and returns the exit status: `failure`, if a command that succeeded lost output."""
    if attachment.has_changed_stdout:
        lines.append(
            "spaces were put into stdout to make workflow commands inert; for exact bytes, redirect it to a file"
        )
    if attachment.output_error:
        lines, status = [attachment.output_error, *lines], status or failure
    try:
        if lines:
            write_all(2, b"\n" * attachment.ends_mid_line)
            attachment.ends_mid_line = False
            say(*lines)
    except OSError:
        pass  # the status still counts
    return status


def _located(refusal: Refused, settings: Settings, in_file: dict[str, object]) -> Refusal:
    """Names the line of the policy file, or else the flag, that set what the daemon refused."""
    location, problem = refusal.problem.get("location", []), refusal.problem.get("problem")
    try:
        value = in_file
        for key in location[1:]:
            value = value[key]  # type: ignore[assignment]
    except (LookupError, TypeError):
        value = in_file
    if value is not in_file and isinstance(location[-1], int):  # flags only add to a file's lists
        from sandboxd.policy.file import line_in

        path, keys = settings["policy"][0], ".".join(location[1:-1])
        return Refusal(f"{path}:{line_in(path, tuple(location[1:]))}: {keys}: {problem}")
    return Refusal(f"{flag}: {problem}" if (flag := flag_for(location)) else str(refusal))


def _as_sent(text: str) -> str:
    """The daemon reads text as UTF-8, whatever the caller's locale, so that the same bytes arrive."""
    return text if text.isascii() else os.fsencode(text).decode(errors="surrogateescape")

"""How each engine is started with a workflow's tools. Each reads its prompt from stdin, which has no size limit."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from sandboxd.workflows.agent.settings import Engine
from sandboxd.workflows.basics import SHARED, Json

INSIDE = "/run/workflow"  # where the jail has the programs in inside/


@dataclass
class Launch:
    arguments: list[str]
    settings: dict[str, Json] = field(default_factory=dict)  # for JSON files in the home
    variables: dict[str, str] = field(default_factory=dict)


def program(python: str, name: str) -> list[str]:
    return [python, "-ISB", f"{INSIDE}/{name}.py"]


def launch(engine: Engine, python: str) -> Launch:
    """Engines' own lists and fetchers differ, and Codex has neither, so all get the same hook and the same server."""
    hook = shlex.join(program(python, "bash_list")) if engine.bash is not None or not engine.edit else None
    command, *arguments = program(python, "web_fetch")
    made = _LAUNCHES[engine.id](engine, hook, {"command": command, "args": arguments} if engine.web_fetch else None)
    made.arguments += engine.args
    return made


def _option(flag: str, value: object) -> list[str]:
    return [flag, str(value)] if value else []


def _hooks(matcher: str, hook: str) -> list[Json]:
    return [{"matcher": matcher, "hooks": [{"type": "command", "command": hook}]}]


def _copilot(engine: Engine, hook: str | None, fetcher: Json | None) -> Launch:
    off = ["web_fetch"] + ["bash", "read_bash", "stop_bash", "list_bash"] * (engine.bash == [])
    off += ["create", "edit", "apply_patch"] * (not engine.edit)
    made = Launch(["--allow-all", "--no-ask-user", "--disable-builtin-mcps", f"--excluded-tools={','.join(off)}"])
    made.arguments += _option("--reasoning-effort", engine.effort) + _option("--agent", engine.agent)
    made.arguments += ["--no-custom-instructions"] * engine.bare
    if (engine.max_continuations or 1) > 1:
        made.arguments += ["--autopilot", "--max-autopilot-continues", str(engine.max_continuations)]
    if hook:
        hooks = {"preToolUse": [{"type": "command", "matcher": "bash", "bash": hook}]}
        made.settings[".copilot/hooks/sandboxd.json"] = {"version": 1, "hooks": hooks}
    if fetcher:
        made.settings[".copilot/mcp-config.json"] = {"mcpServers": {"web-fetch": fetcher | {"tools": ["*"]}}}
    return made


def _claude(engine: Engine, hook: str | None, fetcher: Json | None) -> Launch:
    off = ["WebFetch"] + ["WebSearch"] * (not engine.web_search) + ["Bash", "Monitor"] * (engine.bash == [])
    off += ["Edit", "Write", "NotebookEdit"] * (not engine.edit)
    made = Launch(["--print", "--dangerously-skip-permissions", f"--disallowed-tools={','.join(off)}", "--no-chrome"])
    made.arguments += _option("--effort", engine.effort) + _option("--agent", engine.agent)
    made.variables["ENABLE_TOOL_SEARCH"] = "false"  # or the model would first have to look for the output tools
    if engine.bare:  # its --bare would drop the hook and the MCP servers too
        made.variables |= {"CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1", "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1"}
    if hook:
        made.settings[".claude/settings.json"] = {"hooks": {"PreToolUse": _hooks("Bash|Monitor", hook)}}
    if fetcher:
        made.settings[".claude.json"] = {"mcpServers": {"web-fetch": fetcher}}
    return made


def _codex(engine: Engine, hook: str | None, fetcher: Json | None) -> Launch:
    made = Launch(["exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"])
    made.arguments += _option("--model", engine.model)
    keys: Json = {"model_reasoning_effort": engine.effort} if engine.effort else {}
    keys |= {"web_search": "live"} if engine.web_search else {}
    keys |= {"project_doc_max_bytes": 0} if engine.bare else {}
    keys |= {"features.shell_tool": False} if engine.bash == [] else {}
    if fetcher:
        keys |= {f"mcp_servers.web-fetch.{key}": value for key, value in fetcher.items()}
    made.arguments += [word for key, value in keys.items() for word in ("-c", f"{key}={json.dumps(value)}")]
    if hook:
        made.arguments.append("--dangerously-bypass-hook-trust")
        made.settings[".codex/hooks.json"] = {"hooks": {"PreToolUse": _hooks("^(Bash|apply_patch)$", hook)}}
    return made


def _gemini(engine: Engine, hook: str | None, fetcher: Json | None) -> Launch:
    off = ["web_fetch"] + ["google_web_search"] * (not engine.web_search) + ["run_shell_command"] * (engine.bash == [])
    settings: Json = {"tools": {"exclude": off + ["write_file", "replace"] * (not engine.edit)}}
    settings |= {"hooks": {"BeforeTool": _hooks("run_shell_command", hook)}} if hook else {}
    settings |= {"mcpServers": {"web-fetch": fetcher | {"trust": True}}} if fetcher else {}
    variables = {"GITHUB_SHA": ""}  # on seeing it, Gemini withholds nearly every variable from its shell
    return Launch(["--yolo", f"--include-directories={SHARED}"], {".gemini/settings.json": settings}, variables)


_LAUNCHES: dict[str, Callable[[Engine, str | None, Json | None], Launch]] = {
    "copilot": _copilot,
    "claude": _claude,
    "codex": _codex,
    "gemini": _gemini,
}

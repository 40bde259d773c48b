"""Enclaves, and the way to them from a compiled step.

AWF serves them behind gh-aw's gateway, which cannot reach into a jail. So the jail sees a copy of the agent's MCP
settings, in which that one server has our address.
"""

import os
import re

from sandboxd.awf.call import Call
from sandboxd.awf.files import read_text
from sandboxd.jail.protocol import MCP_PORT
from sandboxd.policy.tool_access import urls
from sandboxd.policy.tool_file import respell

_AT_THE_GATEWAY = re.compile(r"http://[\w.-]+(:\d+)?/mcp/awf-enclave(?![\w-])")
# By the variable that leads to each: any engine's settings, Codex's own copy, and the server as a command.
_SETTINGS = {"GH_AW_MCP_CONFIG": "", "CODEX_HOME": "/config.toml", "RUNNER_TEMP": "/gh-aw/mcp-cli/bin/awf-enclave"}


def translate(call: Call) -> None:
    call.policy |= respell({"enclaves": call.settings.get("enclaves")})
    if "AWF_ENCLAVE_MCP_GATEWAY_ENDPOINT" not in call.environment:
        return
    paths = {call.environment[name] + rest for name, rest in _SETTINGS.items() if name in call.environment}
    mounts = [mount for path in sorted(paths) if (mount := _redirected(call, path))]
    if not mounts:
        problem = "the agent would not find them, since no file at $GH_AW_MCP_CONFIG has the URL of `awf-enclave`"
        raise call.settings.refusal("enclaves", f"{problem}; set that variable to the agent's MCP settings")
    call.put("mount", mounts)


def _redirected(call: Call, path: str) -> str | None:
    if os.path.islink(path) or not os.path.isfile(path):
        return None
    text, count = _AT_THE_GATEWAY.subn(urls(["enclave"], MCP_PORT)["enclave"], read_text(path))
    if not count:
        return None
    copy = f"{call.make_scratch()}/settings"
    with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o700), "w", encoding="utf-8") as file:
        file.write(text)
    return f"{copy}:{os.path.realpath(path)}:ro"

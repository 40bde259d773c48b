"""The keys `tools`, `mcp-servers` and `mcp-scripts`, as a policy has them."""

from typing import Any, get_args

from proxy.mcp.policy import Language
from sandboxd.policy.github import TOKEN_VARIABLES, GitHubTools
from sandboxd.policy.locations import FLOWS
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows import reach
from sandboxd.workflows.agent import settings as engine_settings
from sandboxd.workflows.basics import SHARED, Json, Warn, listed
from sandboxd.workflows.keys import check_known, drop, mapping, names_of
from sandboxd.workflows.memory import settings as memory_settings
from sandboxd.workflows.variables import Variables

GATEWAYS = ("github", "timeout", "startup-timeout", "large-result", "cli-proxy")
_FILLED = ("env", "headers", "url", "command", "args", "entrypointArgs", "mounts")
_REGISTRIES = {"npx": "node", "bunx": "node", "uvx": "python", "uv": "python", "pipx": "python"}
IGNORED = dict.fromkeys(("safety-prompt", "mount-as-clis"), "it is gh-aw's own; `cli-proxy` offers servers as commands")
_REFUSED = {
    "serena": "it is not built in; name its container under `mcp-servers`",
    "comment-memory": "no memory is kept in comments; use cache-memory or repo-memory",
}
_NO_REACTIONS = "reactions raise no item's integrity; use approval-labels"
GITHUB_IGNORED = {
    "args": "GitHub's server takes no options here",
    "features": "GitHub's server takes no options here",
    "integrity-proxy": "only the agent's reads are filtered",
    **dict.fromkeys(("endorsement-reactions", "endorser-min-integrity"), _NO_REACTIONS),
}
_GITHUB_REFUSED = dict.fromkeys(
    ("disapproval-reactions", "disapproval-integrity"), "reactions lower no item's integrity; use refusal-labels"
) | {"token-broker": "no token is brokered; name a secret as `github-token`"}


def tools(keys: Json, variables: Variables, warn: Warn) -> Json:
    at, given = ("tools",), mapping(keys, "tools")
    drop(given, at, warn, IGNORED, _REFUSED)
    for name, tool in given.items():
        if name not in GATEWAYS and isinstance(tool, dict) and tool.keys() & {"mcp", "command", "container", "url"}:
            raise Invalid((*at, name), "this is a server; move it under `mcp-servers`")
    check_known(given, at, *GATEWAYS, *engine_settings.TOOLS, *memory_settings.TOOLS, "agentic-workflows")
    made = {key: value for key, value in given.items() if key in GATEWAYS[1:] and value is not None}
    if given.get("github") is not False:  # it is on unless it is turned off
        github = {} if given.get("github") is True else mapping(given, "github", at)
        made["github"] = _github(github, keys, variables, warn)
    if given.get("agentic-workflows", False) is not False:
        instead = "GitHub's `actions` toolset reads runs and their logs in its place"
        warn((*at, "agentic-workflows"), f"gh-aw's own server is not offered; {instead}")
        if isinstance(github := made.get("github"), dict):  # type: ignore[assignment]
            github["toolsets"] = [*listed(github.get("toolsets", "default")), "actions"]
    return made


def _github(given: Json, keys: Json, variables: Variables, warn: Warn) -> Json:
    at = ("tools", "github")
    drop(given, at, warn, GITHUB_IGNORED, _GITHUB_REFUSED)
    given = {"toolsets" if key == "toolset" else key: value for key, value in given.items() if value is not None}
    check_known(given, at, *names_of(GitHubTools), FLOWS)  # also those whose value only a run can work out
    if isinstance(given.get("toolsets"), str):
        given["toolsets"] = given["toolsets"].split(",")
    if mapping(keys, "features").get("cli-proxy") and "allowed" not in given:  # the older way to ask for it
        given.setdefault("mode", "gh-proxy")
    if given.get("lockdown") is True and given.get("min-integrity") in ("none", "unapproved"):
        warn((*at, "min-integrity"), "ignored, since `lockdown: true` means approved; remove one of them")
        del given["min-integrity"]
    if given.get(FLOWS) and keys.get("strict", True):
        raise Invalid((*at, FLOWS), "private text could be published; use `enclaves`, or set `strict: false`")
    if given.get("mode") == "gh-proxy" and "allowed" in given:
        raise Invalid((*at, "allowed"), "this names MCP tools, and mode: gh-proxy has none; remove one of them")
    if (token := given.pop("github-token", keys.get("github-token"))) is None:
        variables.named[TOKEN_VARIABLES[0]] = f"${{{{ secrets.{TOKEN_VARIABLES[0]} }}}}"
        return given
    return given | {"github-token": reference(token, (*at, "github-token"), variables)}


def reference(token: object, at: Location, variables: Variables) -> str:
    if not isinstance(token, str) or not token.startswith("${{") or "${{" in (made := variables.refer(token, at, True)):
        raise Invalid(at, "the agent can read this file; keep the token in a secret, and write ${{ secrets.NAME }}")
    return made


def entries(keys: Json, section: str, allowed: list[str], variables: Variables, warn: Warn) -> Json:
    """Servers or scripts. One with no `network` has the agent's rules, where gh-aw would give it the whole internet."""
    made, given = {}, mapping(keys, section)
    if given.get("mode") in ("http", "stdio"):
        drop(given, (section,), warn, {"mode": "the gateway serves every script"}, {})
    for name in given:
        at, entry = (section, name), mapping(given, name, (section,))
        ignored = dict.fromkeys(("proxy-args", "guard-policies"), "the gateway is sandboxd's own")
        drop(entry, at, warn, ignored, {"auth": "no token is fetched for a server; give one under `headers`"})
        for language in get_args(Language):
            if "${{" in str(entry.get(language)):
                raise Invalid((*at, language), "an expression would become the script's text; set a variable in `env`")
        if SHARED in str(entry) and not entry.keys() & {"mounts", "url"}:
            warn(at, f"a tool has a jail of its own, without {SHARED}; add `mounts: [{SHARED}/agent]` if it needs that")
        entry |= {key: _referred(entry[key], (*at, key), variables) for key in _FILLED if key in entry}
        if isinstance(own := entry.get("network"), dict):
            entry["network"] = own = dict(own)
            drop(own, (*at, "network"), warn, ignored, {})
            own |= {"allowed": reach.rules(listed(own.get("allowed")), (*at, "network", "allowed"), warn)}
        elif own is None and "url" not in entry:
            registry = listed(_REGISTRIES.get(str(entry.get("command"))))
            entry["network"] = {"allowed": [*dict.fromkeys([*allowed, *registry])]}
        made[name] = entry
    return made


def _referred(value: Any, at: Location, variables: Variables) -> Any:
    if isinstance(value, dict):
        return {key: _referred(each, (*at, key), variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_referred(each, (*at, index), variables) for index, each in enumerate(value)]
    return variables.refer(value, at) if isinstance(value, str) else str(value) if isinstance(value, float) else value

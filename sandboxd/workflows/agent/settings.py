"""The keys `engine` and `model`, and those of `tools` that are the engine's own."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from proxy.llm.providers import PROVIDERS
from sandboxd.policy.credentials import holds_a_credential
from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.agent import models
from sandboxd.workflows.agent.inside.bash_list import commands_in
from sandboxd.workflows.basics import Json, Warn

EngineId = Literal["copilot", "claude", "codex", "gemini"]
TOOLS = ("bash", "edit", "web-fetch", "web-search", "playwright")
MODEL_VARIABLES = {"copilot": "COPILOT_MODEL", "claude": "ANTHROPIC_MODEL", "gemini": "GEMINI_MODEL"}
LATE = "SANDBOXD_ENGINE_"  # starts the name of a variable in which Actions hands over what an expression came to
CODEX_SEARCHER = "gpt-5.5"  # later models search through an API of their own, which the proxy does not serve
VERSION = r"latest|\d+(\.\d+){0,2}(-[\w.-]{1,50})?"

_PROVIDERS = {"copilot": "copilot", "claude": "anthropic", "codex": "openai", "gemini": "gemini"}
_SWITCHES = {
    "claude": {"CLAUDE_CODE_USE_BEDROCK": "bedrock", "CLAUDE_CODE_USE_VERTEX": "vertex"},
    "gemini": {"GOOGLE_GENAI_USE_VERTEXAI": "vertex"},
}
_OWN_SERVER = ("COPILOT_PROVIDER_BASE_URL", "COPILOT_PROVIDER_TYPE")
# gh-aw's, less providers, telemetry, the host's addresses and package registries.
_HOSTS = {
    "copilot": "github.com raw.githubusercontent.com",
    "claude": "defaults github.com *.githubusercontent.com github-cloud.s3.amazonaws.com ghcr.io cdn.playwright.dev"
    " playwright.download.prss.microsoft.com",
    "codex": "github.com",
    "gemini": "github.com raw.githubusercontent.com",
}
_READING = "echo printf ls pwd cat head tail grep wc sort uniq date yq".split()
_COMMITTING = [f"git {verb}" for verb in "checkout branch switch add rm commit merge status".split()]
BROWSERS = ("chromium", "chrome", "chrome-for-testing", "firefox", "webkit")
BROWSER_HOSTS = ("allowed_domains", "allowed-domains")  # older keys of playwright's, which go to the firewall
_SECRET = re.compile(r"(?is)\$\{\{.*?(\bsecrets\b|\bgithub\b(?!\s*\.\s*(?!token\b)\w))")
_ONLY_FOR = {"agent": ("copilot", "claude"), "max-continuations": ("copilot",), "bare": ("copilot", "claude", "codex")}
IGNORED = {
    "user-agent": "the engine sends its own",
    "error_patterns": "the engine's log is not searched",
    "description": "it is shown nowhere",
    "display-name": "it is shown nowhere",
    "concurrency": "use the top-level concurrency",
    **dict.fromkeys(("copilot-sdk", "max-tool-denials"), "Copilot's CLI runs in the SDK's place"),
}
_REFUSED = {
    "auth": "put the provider's variables for OIDC under engine.env, and add the permission id-token: write",
    "checksums-sha256": "the engine comes from npm, not from a release; remove it, or put your own copy on PATH",
    "config": "give each setting under engine.args, as -c KEY=VALUE",
    "token-weights": "spend is counted at the provider's prices, which the operator's file can replace",
    "steps": "every engine runs in the jail; use the top-level steps, or engine.command",
    **dict.fromkeys(("harness", "driver"), "name a program that starts the engine in engine.command"),
}

_Text = Annotated[str, Meta(max_length=10_000, pattern=r"^[^\x00]*$")]
_Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]


class Playwright(Strict, frozen=True):
    version: str | None = None
    mode: Literal["cli", "mcp"] = "cli"
    browsers: Annotated[list[str], Meta(min_length=1, max_length=5)] = field(default_factory=lambda: ["chromium"])


class _Written(Strict, frozen=True):
    id: EngineId = "copilot"
    version: _Text | int | float | None = None
    model: _Text | None = None
    max_turns: _Count | _Text | None = None
    max_continuations: _Count | None = None
    args: Annotated[list[_Text], Meta(max_length=100)] = field(default_factory=list)
    env: Annotated[dict[str, Any], Meta(max_length=100)] = field(default_factory=dict)
    agent: Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}$")] | None = None
    command: _Text | None = None
    api_target: Annotated[str, Meta(pattern=r"^[\w.:/-]{1,300}$")] | None = None
    permission_mode: Literal["auto", "acceptEdits", "bypassPermissions"] | None = None
    bare: bool = False


class Engine(Struct, frozen=True, kw_only=True):
    """A text that held an expression is here the name of a variable, which starts with LATE."""

    id: EngineId = "copilot"
    provider: str = "copilot"  # for `llm`
    model: str | None = None
    max_turns: int | str | None = None
    secrets: dict[str, str] = {}  # each variable that the engine's and the detector's proxies need, with its expression
    permissions: dict[str, str] = {}  # that those variables need, such as copilot-requests
    hosts: list[str] = []  # for network.allowed
    catalogue: str | None = None  # the provider whose aliases hold
    effort: str | None = None
    version: str | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}  # for the jail
    agent: str | None = None
    bare: bool = False
    max_continuations: int | None = None
    bash: list[str] | None = None  # None allows all
    edit: bool = True
    web_fetch: bool = False
    web_search: bool = False
    playwright: Playwright | None = None


def read(frontmatter: Json, warn: Warn) -> Engine:
    """Raises Invalid, with a location from the top of the frontmatter."""
    written = _written(frontmatter.get("engine"), warn)
    variables = {name: _variable(name, value) for name, value in written.env.items()}
    at: Location = ("engine", "model") if written.model else ("model",)
    model = written.model or convert_at(at, frontmatter.get("model"), str | None)  # type: ignore[arg-type]
    model = variables.pop(MODEL_VARIABLES.get(written.id, ""), model)
    provider = _provider(written.id, model, variables)
    secrets, permissions = _for_the_proxy(provider, written, variables, frontmatter)
    has_own_server = {PROVIDERS[provider].url_variable, *_OWN_SERVER} & {*secrets} - {"COPILOT_API_URL"}
    catalogue = None if has_own_server or model in _mapping(_mapping(frontmatter, "models"), "aliases") else provider

    def late(location: Location, text: str) -> str:
        if _SECRET.search(text) or holds_a_credential(text):
            raise Invalid(location, "the agent would see this secret; give it to one of mcp-servers or mcp-scripts")
        if "${{" not in text:
            return text
        secrets[name := f"{LATE}{len(secrets)}"] = text
        return name

    effort = None
    if model and (model := late(at, model)) not in secrets:
        model, effort = choose_model(written.id, model, catalogue, at)
    version = None if written.version is None else late(("engine", "version"), str(written.version).removeprefix("v"))
    if version is not None and version not in secrets and not re.fullmatch(VERSION, version):
        raise Invalid(("engine", "version"), "expected a version, such as 1.2.3, or latest")
    tools = _mapping(frontmatter, "tools")
    if (web_search := _is_on(tools, "web-search")) and (why := why_no_search(written.id, provider, model)):
        warn(("tools", "web-search"), f"this is ignored, since {why}")
        web_search = False
    if web_search and written.id == "codex":
        model = model or CODEX_SEARCHER
    playwright = _playwright(tools)
    return Engine(
        id=written.id,
        provider=provider,
        model=model,
        max_turns=written.max_turns,
        permissions=permissions,
        hosts=_HOSTS[written.id].split(),
        catalogue=catalogue,
        effort=effort,
        version=version,
        command=written.command and late(("engine", "command"), written.command),
        args=[late(("engine", "args", index), text) for index, text in enumerate(written.args)],
        env={name: late(("engine", "env", name), text) for name, text in variables.items()},
        secrets=secrets,
        agent=written.agent,
        bare=written.bare,
        max_continuations=written.max_continuations,
        bash=_bash(tools, _mapping(frontmatter, "safe-outputs"), playwright),
        edit=_is_on(tools, "edit", default=True),
        web_fetch=_is_on(tools, "web-fetch"),
        web_search=web_search,
        playwright=playwright,
    )


def choose_model(engine: str, name: str, catalogue: str | None, at: Location = ("model",)) -> tuple[str, str | None]:
    try:
        model, effort = models.resolve(name, catalogue)
    except ValueError as error:
        raise Invalid(at, str(error)) from None
    if effort and engine == "gemini":
        raise Invalid(at, "gemini has no setting for effort; remove ?effort=")
    return model, effort


def why_no_search(engine: str, provider: str, model: str | None) -> str | None:
    if provider in ("copilot", "bedrock"):
        fix = "add a search server under mcp-servers, or use claude, codex or gemini with its own provider"
        return f"{provider} has no search to offer; {fix}"
    if engine == "codex" and re.match(r"gpt-(5\.[6-9]|[6-9]|daybreak)", model or ""):
        return f"codex cannot search with {model}; use {CODEX_SEARCHER}"
    return None


def _mapping(keys: Json, key: str) -> Json:
    return value if isinstance(value := keys.get(key), dict) else {}


def _written(given: object, warn: Warn) -> _Written:
    keys = dict(given) if isinstance(given, dict) else {} if given is None else {"id": given}
    for key in [*keys]:
        if key in _REFUSED:
            raise Invalid(("engine", key), f"this is not supported; {_REFUSED[key]}")
        if key in IGNORED:
            warn(("engine", key), f"this is ignored; {IGNORED[key]}")
        if key in IGNORED or keys[key] is None:
            del keys[key]
    written = convert_at(("engine",), keys, _Written)
    for key, engines in _ONLY_FOR.items():
        if keys.get(key) and written.id not in engines:
            raise Invalid(("engine", key), f"this is for {', '.join(engines)}, not {written.id}; remove it")
    if written.permission_mode:
        warn(("engine", "permission-mode"), "this is ignored; `tools` decides what the agent may use")
    if isinstance(turns := written.max_turns, str) and not re.fullmatch(r"[1-9][0-9]{0,8}|\$\{\{.*\}\}", turns):
        raise Invalid(("engine", "max-turns"), "expected a positive whole number, or an expression")
    return written


def _variable(name: str, value: object) -> str:
    at = ("engine", "env", name)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise Invalid(at, "the name of a variable is letters, digits and underscores")
    text = str(value).lower() if isinstance(value, bool | int | float) else value
    return convert_at(at, text, _Text)


def _provider(engine: str, model: str | None, variables: dict[str, str]) -> str:
    """Takes the switch that chose it out of `variables`, since the jail gets its own."""
    for name, provider in _SWITCHES.get(engine, {}).items():
        if variables.pop(name, "") in ("1", "true"):
            return provider
    if engine != "gemini" and (model or "").startswith("copilot/"):
        return "copilot"
    return _PROVIDERS[engine]


def _for_the_proxy(
    name: str, written: _Written, variables: dict[str, str], frontmatter: Json
) -> tuple[dict[str, str], dict[str, str]]:
    """Its variables, which it takes out of `variables`, and the permissions that they need."""
    provider = PROVIDERS[name]
    own = [*provider.variables, *((*_OWN_SERVER, "COPILOT_PROVIDER_WIRE_API") if name == "copilot" else ())]
    found = {key: variables.pop(key) for key in own if key in variables}
    for key in provider.keys:
        if "${{" not in found.get(key, "${{") and found[key] != "none":
            raise Invalid(("engine", "env", key), f"the agent can read this file; write ${{{{ secrets.{key} }}}}")
    if target := written.api_target:
        found[provider.url_variable] = target if "://" in target else f"https://{target}"
    if {*provider.keys, *provider.federation[:1], _OWN_SERVER[0]} & {*found}:
        return found, {}
    asked = (_mapping(frontmatter, key).get("copilot-requests") for key in ("permissions", "features"))
    if name == "copilot" and any(each in ("write", True) for each in asked):
        return found | {provider.usual_key: "${{ github.token }}"}, {"copilot-requests": "write"}
    either = "secrets.CODEX_API_KEY || " if name == "openai" else ""
    return found | {provider.usual_key: f"${{{{ {either}secrets.{provider.usual_key} }}}}"}, {}


def _is_on(tools: Json, key: str, default: bool = False) -> bool:
    value = tools.get(key, default)
    if not (value is None or value == {} or isinstance(value, bool)):
        raise Invalid(("tools", key), "this takes no settings; write true, false or nothing")
    return value is not False


def _playwright(tools: Json) -> Playwright | None:
    at = ("tools", "playwright")
    if not (keys := _mapping(tools, "playwright")):
        return Playwright() if _is_on(tools, "playwright") else None
    asked = convert_at(at, {key: each for key, each in keys.items() if key not in BROWSER_HOSTS}, Playwright)
    if asked.mode == "mcp":
        raise Invalid((*at, "mode"), "the agent drives the browser with playwright-cli; remove mode")
    if asked.version and not re.fullmatch(f"(?![1-9])({VERSION})", asked.version):
        raise Invalid((*at, "version"), "expected a version of @playwright/cli, such as 0.1.22")
    if wrong := [name for name in asked.browsers if name not in BROWSERS]:
        raise Invalid((*at, "browsers"), f"{wrong[0][:60]!r} is not a browser; choose from {', '.join(BROWSERS)}")
    browsers = dict.fromkeys("chromium" if name.startswith("chrom") else name for name in asked.browsers)
    return Playwright(version=asked.version, browsers=[*browsers])


def _bash(tools: Json, outputs: Json, playwright: Playwright | None) -> list[str] | None:
    at, given = ("tools", "bash"), tools.get("bash", True)
    if given is True:
        return None
    if given is False:
        if playwright:
            raise Invalid(at, "playwright is driven from the shell; write `bash: []` to allow it and nothing else")
        return []
    entries: list[str] = convert_at(at, [] if given is None else given, Annotated[list[_Text], Meta(max_length=1000)])  # type: ignore[arg-type]
    if {"*", ":*"} & {entry.strip() for entry in entries}:
        return None
    patterns = [] if given == [] else [*_READING]
    for index, entry in enumerate(entries):
        try:
            if "${{" in entry or not (commands := commands_in(entry)):
                raise ValueError("it is empty, or holds an expression")
        except ValueError as error:
            raise Invalid((*at, index), f"{error}; write a command, such as `git diff` or `npm:*`") from None
        patterns += commands
    if {"create-pull-request", "push-to-pull-request-branch"} & {*outputs}:
        patterns += _COMMITTING
    return [*dict.fromkeys(patterns + ["playwright-cli"] * bool(playwright))]

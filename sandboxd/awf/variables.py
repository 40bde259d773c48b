"""The command's environment. In rising order: --env-file, the caller's, what AWF sets, and -e."""

import os
import re

from sandboxd.awf.call import Call
from sandboxd.awf.files import read_text
from sandboxd.awf.models import KEYS, NOT_A_KEY, OTHER_KEYS, URLS

MAX_VALUE_BYTES = 64 << 10
_KEYS = {*(name for names in KEYS.values() for name in names), *OTHER_KEYS}
# AWF keeps these out even if -e names them.
_NEVER = _KEYS | set(
    """
    SUDO_COMMAND SUDO_USER SUDO_UID SUDO_GID ACTIONS_RUNTIME_TOKEN ACTIONS_RESULTS_URL ACTIONS_ID_TOKEN_REQUEST_URL
    ACTIONS_ID_TOKEN_REQUEST_TOKEN GITHUB_TOKEN GH_TOKEN GITHUB_API_TOKEN GH_ACCESS_TOKEN GITHUB_PERSONAL_ACCESS_TOKEN
    GITHUB_PAT GOOGLE_GEMINI_BASE_URL GEMINI_API_BASE_URL GOOGLE_VERTEX_BASE_URL OPENAI_ENDPOINT_OVERRIDE
    MCP_GATEWAY_HOST_DOMAIN OLDPWD SHLVL _
    """.split()
)
_ALWAYS_SET = {"PATH", "PWD"}
_SET_BY_THE_DAEMON = {
    *(name for proxy in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY") for name in (proxy, proxy.lower())),
    *(variable for variable, _ in URLS.values()),
    *("HOME", "COPILOT_PROVIDER_BASE_URL"),
}
_USUAL = """
    XDG_CONFIG_HOME AZURE_CONFIG_DIR COPILOT_OTEL_FILE_EXPORTER_PATH GITHUB_AW_OTEL_TRACE_ID
    GITHUB_AW_OTEL_PARENT_SPAN_ID
""".split()
_TOOLCHAINS = ("GOROOT", "CARGO_HOME", "RUSTUP_HOME", "JAVA_HOME", "DOTNET_ROOT", "BUN_INSTALL")
_JAVA_PROXY = " ".join(
    (
        *(f"-D{scheme}.proxyHost=172.30.0.10 -D{scheme}.proxyPort=3128" for scheme in ("http", "https")),
        "-Dhttp.nonProxyHosts=",
    )
)


def read_given(call: Call) -> tuple[dict[str, str], dict[str, str]]:
    """Those of --env-file, and those of -e. A provider's key among them goes to the proxy."""
    settings, environment = call.settings, call.environment
    in_file, chosen = {}, {}
    if path := settings.get("environment.envFile"):
        for number, line in enumerate(read_text(path).replace("\r\n", "\n").split("\n"), 1):
            name, equals, value = line.strip().partition("=")
            if equals and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                in_file[name] = value
            elif line.strip() and not name.startswith("#"):
                call.warnings.append(f"{path}:{number} is not NAME=VALUE, and is passed over")
    for text in settings.get("--env", ()):
        name, equals, value = text.partition("=")
        if equals or name in environment:
            chosen[name] = value if equals else environment[name]
    environment |= {name: value for name, value in in_file.items() if name in _KEYS and not environment.get(name)}
    environment |= {name: value for name, value in chosen.items() if name in _KEYS}
    return in_file, chosen


def translate(call: Call, in_file: dict[str, str], chosen: dict[str, str]) -> None:
    environment, passes_all = call.environment, call.settings.get("environment.envAll")
    excluded = {*_NEVER, *call.settings.get("environment.excludeEnv", ())} - _ALWAYS_SET
    if ignored := [name for name in chosen if name in _ALWAYS_SET or (name in _NEVER and name not in _KEYS)]:
        call.warnings.append(f"-e does not pass {', '.join(ignored)}, as in AWF")
    overridden = {*_SET_BY_THE_DAEMON, *(environment if passes_all else ())}
    variables = {name: value for name, value in in_file.items() if name not in overridden}
    variables |= _passed(environment, passes_all)
    variables = {name: value for name, value in variables.items() if name not in excluded | _ALWAYS_SET}
    variables |= _set_by_awf(call) | call.variables
    variables |= {name: value for name, value in chosen.items() if name not in excluded | _ALWAYS_SET}
    unwanted = (
        name
        for name, value in environment.items()
        if len(value) > MAX_VALUE_BYTES or (name.startswith("OTEL_") and name.endswith("HEADERS"))
    )
    excluded = {*excluded, *unwanted}.intersection(environment).difference(variables)
    if call.settings.get("container.tty"):
        environment.pop("NO_COLOR", None)
    call.put("exclude-env", sorted(excluded))
    call.put("env", [f"{name}={value}" for name, value in variables.items()])
    _extend_path(environment)


def _passed(environment: dict[str, str], passes_all: bool) -> dict[str, str]:
    """Those that AWF passes and the daemon would not."""
    if passes_all:
        # A switch is no secret, whatever its name.
        names = [name for name, value in environment.items() if value in (NOT_A_KEY, "true", "false")]
        names = [name for name in names if name.isidentifier() and name.isascii()]
        names += ("RUNNER_TEMP", "GITHUB_STEP_SUMMARY")
    elif names := [name for name in environment if name.startswith("OTEL_") and not name.endswith("HEADERS")]:
        from sandboxd.policy.credentials import holds_a_credential, names_a_credential

        names = [name for name in names if not names_a_credential(name) and not holds_a_credential(environment[name])]
    return {name: environment[name] for name in (*names, *_USUAL) if name in environment}


def _set_by_awf(call: Call) -> dict[str, str]:
    environment = call.environment
    direct = ["localhost", "127.*", "api-proxy", "172.30.0.30", *call.settings.get("network.topologyAttach", ())]
    variables = {f"AWF_{name}": environment[name] for name in _TOOLCHAINS if environment.get(name)}
    variables["JAVA_TOOL_OPTIONS"] = _JAVA_PROXY + "|".join(direct)
    server = environment.get("GITHUB_SERVER_URL", "").partition("://")[2].strip("/").lower()
    if server not in ("", "github.com"):
        variables["GH_HOST"] = server
    if call.settings.get("container.tty"):
        return variables | {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "120"}
    return variables | {"NO_COLOR": "1"}


def _extend_path(environment: dict[str, str]) -> None:
    """By what this step has added for later ones."""
    if os.path.isfile(path := environment.get("GITHUB_PATH", "")):
        added = [line.strip() for line in reversed(read_text(path).splitlines())]
        entries = [*added, *environment.get("PATH", os.defpath).split(":")]
        environment["PATH"] = ":".join(dict.fromkeys(filter(None, entries)))

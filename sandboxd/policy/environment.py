"""Which of the caller's variables a jail gets."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from msgspec import Struct

from sandboxd.paths import is_within
from sandboxd.policy.credentials import holds_a_credential, names_a_credential
from sandboxd.policy.mirrors import without_credentials
from sandboxd.policy.model import Policy
from sandboxd.policy.registries import FILE_VARIABLES

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MIN_SECRET_LENGTH = 8  # a shorter value turns up in other text by chance

# Each names a directory, which appears in the jail.
TOOLCHAIN_VARIABLES = """
    AGENT_TOOLSDIRECTORY ANDROID_HOME ANDROID_SDK_ROOT ASDF_DATA_DIR ASDF_DIR BUN_INSTALL CARGO_HOME
    CONDA_PREFIX DENO_DIR DOTNET_ROOT GEM_HOME GOCACHE GOMODCACHE GOPATH GOROOT GRADLE_HOME GRADLE_USER_HOME
    JAVA_HOME M2_HOME MAVEN_HOME NVM_DIR PIPX_HOME PLAYWRIGHT_BROWSERS_PATH PNPM_HOME PYENV_ROOT RBENV_ROOT
    RUNNER_TOOL_CACHE RUSTUP_HOME SDKMAN_DIR UV_CACHE_DIR VIRTUAL_ENV VOLTA_HOME
""".split()
# Each names a file of certificates, which appears in the jail.
TRUST_VARIABLES = """
    AWS_CA_BUNDLE CARGO_HTTP_CAINFO CONDA_SSL_VERIFY CURL_CA_BUNDLE DENO_CERT GIT_SSL_CAINFO
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH HTTPLIB2_CA_CERTS NIX_SSL_CERT_FILE NODE_EXTRA_CA_CERTS PIP_CERT
    NPM_CONFIG_CAFILE npm_config_cafile REQUESTS_CA_BUNDLE SSL_CERT_FILE
""".split()
_SETTINGS = """
    COLORTERM COLUMNS FORCE_COLOR LANG LANGUAGE LINES NO_COLOR PATH SHELL SSL_CERT_DIR TERM TZ CC CFLAGS
    CPPFLAGS CXX CXXFLAGS GEM_PATH GOFLAGS GOTOOLCHAIN LDFLAGS LD_LIBRARY_PATH NODE_PATH NVM_BIN
    PKG_CONFIG_PATH PYENV_VERSION RUSTFLAGS RUSTUP_TOOLCHAIN SOURCE_DATE_EPOCH pythonLocation
    GIT_AUTHOR_EMAIL GIT_AUTHOR_NAME GIT_COMMITTER_EMAIL GIT_COMMITTER_NAME CI
    ANTHROPIC_MODEL ANTHROPIC_SMALL_FAST_MODEL COPILOT_MODEL GEMINI_MODEL OPENAI_API_VERSION RUNNER_ARCH RUNNER_DEBUG
    RUNNER_ENVIRONMENT RUNNER_OS DENO_TLS_CA_STORE NODE_USE_SYSTEM_CA UV_NATIVE_TLS UV_SYSTEM_CERTS UV_TLS_CA_STORE
""".split()
# These say where packages come from. A jail gets them without the users and passwords in their URLs.
GO_MIRROR_VARIABLES = "GOINSECURE GONOPROXY GONOSUMDB GOPRIVATE GOPROXY GOSUMDB".split()
_MIRROR_VARIABLES = """
    PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL PIP_NO_INDEX PIP_TRUSTED_HOST UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL
    UV_FIND_LINKS UV_INDEX UV_INDEX_STRATEGY UV_INDEX_URL UV_INSECURE_HOST UV_PYTHON_INSTALL_MIRROR
    CONDA_CHANNELS CONDA_CHANNEL_ALIAS CONDA_DEFAULT_CHANNELS COREPACK_NPM_REGISTRY NVM_NODEJS_ORG_MIRROR
    CARGO_REGISTRY_DEFAULT RUSTUP_DIST_SERVER RUSTUP_UPDATE_ROOT MVNW_REPOURL PLAYWRIGHT_DOWNLOAD_HOST
""".split()
_MIRROR_PATTERNS = [
    r"CARGO_REGISTRIES_\w+_(?:INDEX|PROTOCOL)",
    r"(?i:npm_config_(?:@[\w.-]+:)?registry|yarn_registry|yarn_npm_registry_server)",  # these tools take any case
]
_NAMES_A_MIRROR = re.compile("|".join([*GO_MIRROR_VARIABLES, *_MIRROR_VARIABLES, *_MIRROR_PATTERNS]))
# Each names a package manager's settings. The jail has what it may of them in the tool's usual place.
SETTINGS_FILE_VARIABLES = [name for names in FILE_VARIABLES.values() for name in names]
_GITHUB_CONTEXT = """
    ACTION ACTIONS ACTOR ACTOR_ID API_URL BASE_REF EVENT_NAME GRAPHQL_URL HEAD_REF JOB REF REF_NAME
    REF_PROTECTED REF_TYPE REPOSITORY REPOSITORY_ID REPOSITORY_OWNER REPOSITORY_OWNER_ID RUN_ATTEMPT RUN_ID
    RUN_NUMBER SERVER_URL SHA TRIGGERING_ACTOR WORKFLOW WORKFLOW_REF WORKFLOW_SHA WORKSPACE
""".split()
_ALLOWED = {*TOOLCHAIN_VARIABLES, *TRUST_VARIABLES, *_SETTINGS, *(f"GITHUB_{name}" for name in _GITHUB_CONTEXT)}
_ALLOWED_PREFIXES = ("LC_", "JAVA_HOME_", "GOROOT_")

# Each names a file that holds a credential. So does a credential's name with one of these endings.
_CREDENTIAL_FILE_VARIABLES = ("AZURE_CLIENT_CERTIFICATE_PATH", "KUBECONFIG", "NETRC", "PGPASSFILE")
_NAMES_A_FILE = re.compile(r"_(FILE|FILE_OVERRIDE|PATH|CREDENTIALS)\Z", re.IGNORECASE)

RUNNER_FILE_VARIABLES = ("GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY")
# Places to hide as a home is, from every jail that the caller starts. Each is percent-encoded, and `:` parts them.
PRIVATE_VARIABLE = "SANDBOXD_PRIVATE"
# These say where things are on the host, for planning what to hide.
PLANNING_VARIABLES = (
    *("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "RUNNER_TEMP", "RUNNER_WORKSPACE"),
    *RUNNER_FILE_VARIABLES,
    *SETTINGS_FILE_VARIABLES,
    PRIVATE_VARIABLE,
)
# These point at things that are not in the jail, and would only make programs fail.
_HOST_ONLY = {
    *RUNNER_FILE_VARIABLES,
    *("ALL_PROXY", "DBUS_SESSION_BUS_ADDRESS", "DOCKER_HOST", "OLDPWD", "RUNNER_TEMP", "TEMP", "TMP", "TMPDIR"),
    *("SANDBOXD_SOCKET", "SANDBOXD_STATE_DIR", "XDG_RUNTIME_DIR"),
}


class Selection(Struct, frozen=True):
    inherited: dict[str, str]
    chosen: dict[str, str]  # by --env, which overrides even what sandboxd sets
    withheld: list[str]  # would have been inherited, but for being credentials
    secrets: list[str]  # the values of the caller's credentials
    files: list[str]  # the caller's credentials that are files, less those that --env names


def private_places(environment: Mapping[str, str]) -> list[str]:
    places = (unquote(each, errors="surrogateescape") for each in environment.get(PRIVATE_VARIABLE, "").split(":"))
    return [each for each in places if each.startswith("/") and each.strip("/") and "\0" not in each]


def is_public(path: str, environment: Mapping[str, str]) -> bool:
    """Whether a jail is sure to see it with no mount."""
    return path.startswith("/usr/") and not any(is_within(path, place) for place in private_places(environment))


def select(policy: Policy, caller: Mapping[str, str], keys: list[str]) -> Selection:
    """`keys` are the secrets that this run's services hold."""
    named = {name: value for name, value in caller.items() if names_a_credential(name)}
    secrets = [*keys, *(value for value in named.values() if _could_be_secret(value))]
    excluded = set(map(str, policy.exclude_env))
    chosen = {
        variable.name: value
        for variable in policy.env
        if variable.name not in excluded
        and (value := caller.get(variable.name) if variable.value is None else variable.value) is not None
    }
    inherited, withheld = {"PATH": DEFAULT_PATH}, []
    for name, value in caller.items():
        if name in excluded:
            continue
        if name not in chosen and _NAMES_A_MIRROR.fullmatch(name):
            mirror = without_credentials(value)
            if mirror is None or any(secret in mirror for secret in (secrets if "://" in mirror else keys)):
                withheld.append(name)
            else:
                inherited[name] = mirror
            continue
        is_allowed = is_harmless(name)
        if name in chosen or not (is_allowed or policy.env_all) or name.upper() in _HOST_ONLY or "=" in name:
            continue
        # A password may well equal the repository's name, so the allowlist is searched for real keys alone.
        copies = (secret in value for secret in (keys if is_allowed else secrets))
        # Settings for git come as a numbered set, which it refuses with one missing, and often carry a token.
        if name in named or name.startswith("GIT_CONFIG_") or holds_a_credential(value) or any(copies):
            withheld.append(name)
        elif name:
            inherited[name] = value
    files = [value for name, value in named.items() if _NAMES_A_FILE.search(name)]
    files += (path for name in _CREDENTIAL_FILE_VARIABLES for path in caller.get(name, "").split(":") if path)
    passed = {path for value in chosen.values() for path in (value, *value.split(":"))}
    return Selection(inherited, chosen, sorted(withheld), secrets, sorted({*files} - passed))


def is_harmless(name: str) -> bool:
    """Whether every jail gets this variable."""
    return name in _ALLOWED or name.startswith(_ALLOWED_PREFIXES)


def _could_be_secret(value: str) -> bool:
    return len(value) >= MIN_SECRET_LENGTH and not value.startswith("/")

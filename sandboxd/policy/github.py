"""`tools.github`: its keys, and the server and filters that they stand for."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta

from proxy.mcp.github.rules import GH_SOCKET, GitHubRules, Integrity
from sandboxd.errors import Refusal
from sandboxd.policy.values import BaseUrl, CappedTool, Strict

TOKEN_VARIABLES = ("GH_AW_GITHUB_MCP_SERVER_TOKEN", "GH_AW_GITHUB_TOKEN", "GITHUB_TOKEN", "GH_TOKEN")
BINARY = "github-mcp-server"
IMAGE, VERSION = "ghcr.io/github/github-mcp-server", "v1.10.1"
PUBLIC_SERVER, REMOTE_URL = "https://github.com", "https://api.githubcopilot.com/mcp/"
DEFAULT_TOOLSETS = ("context", "repos", "issues", "pull_requests")
LOG_DOMAINS = ("actions.githubusercontent.com", "blob.core.windows.net")

_FEW = Meta(max_length=1000)
_Names = Annotated[list[str], _FEW] | Annotated[str, Meta(max_length=100_000)]
_USER = (r"[\w-]{1,100}(\[bot\])?", "a user's login")
_LABEL = (r"(?!.*\$\{\{).{1,100}", "a label")
_FORMS = {
    "toolsets": (r"[a-z_-]{1,50}", "a toolset, such as issues"),
    "allowed-repos": (r"all|public|[\w-]{1,100}/([\w.-]{1,100}\*?|\*)", "all, public, OWNER/NAME or OWNER/PREFIX*"),
    "blocked-users": _USER,
    "trusted-users": _USER,
    "approval-labels": _LABEL,
    "refusal-labels": _LABEL,
}


class GitHubTools(Strict, frozen=True):
    toolsets: _Names = "default"
    mode: Literal["local", "remote", "gh-proxy"] = "local"
    allowed: Annotated[list[str | CappedTool], _FEW] | None = None
    read_only: bool = True
    github_token: str | None = None
    github_app: Any = None
    min_integrity: Integrity | None = None
    lockdown: bool | None = None
    allowed_repos: _Names | None = None
    repos: _Names | None = None  # its older name
    blocked_users: _Names = ""
    trusted_users: _Names = ""
    approval_labels: _Names = ""
    refusal_labels: _Names = ""
    version: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None = None
    url: BaseUrl | None = None

    def __post_init__(self) -> None:
        if not self.read_only:
            raise ValueError("GitHub's tools only read; remove read-only, and write through safe-outputs")
        if self.github_app is not None:
            raise ValueError("github-app is not supported; make the app's token first, and give it as github-token")
        if self.repos is not None and self.allowed_repos is not None:
            raise ValueError("repos is the older name of allowed-repos; give one of them")
        if self.lockdown and self.min_integrity in ("none", "unapproved"):
            raise ValueError("lockdown means min-integrity: approved; give one of them")
        if self.url and self.mode != "remote":
            raise ValueError("url names a remote server; add mode: remote")
        for key, (form, meaning) in _FORMS.items():
            if wrong := [name for name in self.names(key) if not re.fullmatch(form, name, re.ASCII)]:
                raise ValueError(f"{key}: {wrong[0][:60]!r} is not {meaning}")
        if len(repos := self.names("allowed-repos")) != 1 and (not repos or {"all", "public"} & set(repos)):
            raise ValueError("allowed-repos is all, public, or a list of one or more repositories")

    def names(self, key: str) -> tuple[str, ...]:
        """A list's entries, in lower case. In a single string, commas or lines part them."""
        given = getattr(self, key.replace("-", "_"))
        if given is None:
            given = "all" if self.repos is None else self.repos
        entries = re.split("[,\n]", given) if isinstance(given, str) else given
        return tuple(name for entry in entries if (name := entry.strip().lower()))


class Setup(NamedTuple):
    rules: GitHubRules
    server: dict[str, Any] | None  # an entry of mcp-servers
    hosts: list[str]  # what the gateway itself dials
    variables: dict[str, str]  # these two are for the agent's jail
    home_files: dict[str, str]


def set_up(asked: GitHubTools, environment: Mapping[str, str], token: str, placeholder: str, has_binary: bool) -> Setup:
    if not re.fullmatch("[!-~]+", token):
        raise Refusal("tools.github needs a token on one line; set GITHUB_TOKEN, or give github-token")
    site, api, graphql = addresses(environment)
    toolsets = _toolsets(asked)
    repos = asked.names("allowed-repos")
    rules = GitHubRules(
        token=token,
        api_url=api,
        graphql_url=graphql,
        site_urls=(_api_of(site), _graphql_of(_api_of(site))),
        repository=environment.get("GITHUB_REPOSITORY", "").lower() or None,
        gh_proxy=asked.mode == "gh-proxy",
        log_domains=LOG_DOMAINS if {"actions", "all"} & set(toolsets) else (),
        min_integrity=asked.min_integrity or ("none" if asked.lockdown is False else "approved"),
        repos=None if repos in (("all",), ("public",)) else repos,
        public_only=repos == ("public",),
        blocked_users=asked.names("blocked-users"),
        trusted_users=asked.names("trusted-users"),
        approval_labels=asked.names("approval-labels"),
        refusal_labels=asked.names("refusal-labels"),
    )
    hosts, logs = _rules_for(api, graphql), [f"*.{domain}" for domain in rules.log_domains]
    if asked.mode == "gh-proxy":
        if asked.allowed is not None:
            raise Refusal("tools.github.allowed names MCP tools, and mode: gh-proxy has none; remove one of them")
        variables = {"GH_TOKEN": placeholder, "GH_NO_UPDATE_NOTIFIER": "1"}
        if site != PUBLIC_SERVER:
            variables |= {"GH_HOST": urlsplit(site).netloc, "GH_ENTERPRISE_TOKEN": placeholder}
        # Without a version, gh would first try to migrate the file.
        config = f'version: "1"\nhttp_unix_socket: "@{GH_SOCKET}"\n'
        return Setup(rules, None, hosts + logs, variables, {".config/gh/config.yml": config})
    if site == PUBLIC_SERVER and api != _api_of(site):  # or the server would take its token to github.com
        site = "://".join(urlsplit(api)[:2])
    if asked.mode == "remote":
        if not asked.url and site != PUBLIC_SERVER:
            raise Refusal(f"GitHub's remote server does not serve {site}; give tools.github.url, or use mode: local")
        url = str(asked.url or REMOTE_URL)
        headers = {"Authorization": f"Bearer {token}", "X-MCP-Readonly": "true", "X-MCP-Toolsets": ",".join(toolsets)}
        return Setup(rules, {"url": url, "headers": headers}, _rules_for(api, graphql, url), {}, {})
    settings = {"GITHUB_PERSONAL_ACCESS_TOKEN": token, "GITHUB_READ_ONLY": "1", "GITHUB_TOOLSETS": ",".join(toolsets)}
    if site == PUBLIC_SERVER:
        files = ["=raw.githubusercontent.com"]
    else:
        settings["GITHUB_HOST"] = site
        files = _rules_for(site, site.replace("://", "://raw.")) if re.search("[a-z]", urlsplit(site).netloc) else []
    program = (
        {"command": BINARY, "args": ["stdio", "--read-only"]}
        if has_binary
        else {"container": f"{IMAGE}:{asked.version or VERSION}"}
    )
    network = {"allowed": list(dict.fromkeys(hosts + files + logs))}
    return Setup(rules, {**program, "env": settings, "network": network}, hosts, {}, {})


def _toolsets(asked: GitHubTools) -> list[str]:
    names = asked.names("toolsets") or ("default",)
    groups = (DEFAULT_TOOLSETS if name in ("default", "action-friendly") else (name,) for name in names)
    return list(dict.fromkeys(name for group in groups for name in group))


def addresses(environment: Mapping[str, str]) -> tuple[str, str, str]:
    """Of the site, its REST API and its GraphQL API."""

    def address(variable: str, default: str) -> str:
        try:
            return str(BaseUrl.parse(environment.get(variable) or default)).rstrip("/")
        except ValueError as error:
            raise Refusal(f"{variable}: {error}") from None

    site = address("GITHUB_SERVER_URL", PUBLIC_SERVER)
    api = address("GITHUB_API_URL", _api_of(site))
    if site == PUBLIC_SERVER:  # an enterprise may be named by its API alone
        guesses = api.replace("://api.", "://"), api.removesuffix("/api/v3")
        site = next((each for each in guesses if _api_of(each) == api), site)
    return site, api, address("GITHUB_GRAPHQL_URL", _graphql_of(api))


def _api_of(site: str) -> str:
    return site.replace("://", "://api.") if site == PUBLIC_SERVER or site.endswith(".ghe.com") else f"{site}/api/v3"


def _graphql_of(api: str) -> str:
    return f"{api.removesuffix('/v3')}/graphql"


def _rules_for(*urls: str) -> list[str]:
    return list(dict.fromkeys(f"={urlsplit(url).netloc}" for url in urls))

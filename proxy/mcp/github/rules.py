"""What the gateway is told about GitHub. The daemon loads this, so it imports little."""

from typing import Literal

from msgspec import Struct

GH_SOCKET = "sandboxd-gh"

Integrity = Literal["none", "unapproved", "approved", "merged"]  # from low to high


class GitHubRules(Struct, frozen=True):
    """Names of repositories, users and labels are in lower case."""

    token: str
    api_url: str = "https://api.github.com"
    graphql_url: str = "https://api.github.com/graphql"
    site_urls: tuple[str, str] = ("https://api.github.com", "https://api.github.com/graphql")  # where gh looks for them
    repository: str | None = None
    gh_proxy: bool = False
    log_domains: tuple[str, ...] = ()  # to whose subdomains the API may send a request for a job's log
    min_integrity: Integrity = "approved"
    repos: tuple[str, ...] | None = None  # o/r, o/* or o/prefix*; None allows all
    public_only: bool = False
    withheld_repos: tuple[str, ...] = ()  # o/r; only for enclaves, whatever else is allowed
    blocked_users: tuple[str, ...] = ()
    trusted_users: tuple[str, ...] = ()
    approval_labels: tuple[str, ...] = ()
    refusal_labels: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"GitHubRules({self.api_url}, {self.repository})"

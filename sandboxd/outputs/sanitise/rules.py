"""What a policy lets text do."""

import re
from dataclasses import dataclass
from functools import cached_property

from firewall.inspection.urls import DEFAULT_PORTS
from firewall.names import parse_authority
from firewall.rules import RuleSet

_ABSOLUTE = re.compile(r"(?:(https?):)?//([^/?#]*)", re.IGNORECASE | re.ASCII)
# A browser skips white space, and reads a backslash as a slash. An entity could spell a colon or a slash.
_RELATIVE = re.compile(r"(?!//)(?:[^:&\\\s/?#]*(?:[?#]|\Z)|[^:&\\\s/?#]*/(?![&\\\s]))")
REPOSITORY = r"[\w.\\-]{1,100}+(?:/[\w.\\-]{1,100}+)?"
ISSUE_URL = rf"(?:(?:https?://|//|www\.)[^\s/]{{1,260}}+)?/({REPOSITORY})/(?:issues|pull|discussions)/(?:\d|#?aw_)"
_ISSUE_URL = re.compile(ISSUE_URL, re.IGNORECASE | re.ASCII)
_HOST = re.compile(r"(?:[a-z+]*:)?/*(?:[^/?#@]*@)?(?:www\.)*([\w.-]*)")


@dataclass(frozen=True)
class Rules:
    hosts: tuple[str, ...] = ()  # as the firewall's rules
    mentions: frozenset[str] = frozenset()  # logins and org/team, in lower case
    max_mentions: int = 50
    repository: str | None = None
    references: tuple[str, ...] | None = None  # owner/name, or `repo` for our own; None for all
    closing_keywords: int = 0

    @cached_property
    def _hosts(self) -> RuleSet:
        return RuleSet([*self.hosts])

    def may_link(self, url: str) -> bool:
        """A relative URL stays on GitHub."""
        if self.refers_elsewhere(url):
            return False
        if not (absolute := _ABSOLUTE.match(url)):
            return bool(_RELATIVE.match(url))
        try:
            host, port = parse_authority(absolute[2])
        except ValueError:
            return False
        port = port or DEFAULT_PORTS["http" if (absolute[1] or "").lower() == "http" else "https"]
        return any(rule.opens(port) for rule in self._hosts.covering(host))

    def may_refer(self, repository: str | None) -> bool:
        if self.references is None:
            return True
        own = (self.repository or "repo").lower()
        return (repository or own).lower() in (own if name == "repo" else name.lower() for name in self.references)

    def refers_elsewhere(self, url: str) -> bool:
        """GitHub reads an issue's URL as a reference to it."""
        issue = self.references is not None and _ISSUE_URL.match(url)
        return bool(issue and not self.may_refer(issue[1]))


def redacted(url: str) -> str:
    """The host alone, in a form that nothing links, with `-` for each letter that could pass for another."""
    found = _HOST.match(url.lower())
    host = re.sub(r"[^a-z0-9.-]", "-", found[1][:60] if found else "").replace("www.", "www-").strip(".-")
    return f"({host}/redacted)" if "." in host or (host and "//" in url) else "(redacted)"

"""Name and port rules. Decisions are pure, say why, and cost the same for ten rules as for ten thousand."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import filterfalse
from typing import Literal

from msgspec import Struct

from firewall.inspection.urls import DEFAULT_PORTS, Scheme, UrlRule, option_for, parse_url_rule
from firewall.names import Destination, bracketed, is_address, parse_authority
from firewall.policy import HOST_GATEWAY, Credential, FirewallPolicy

HTTP_PORT = 80
TLS_PORT = 443
WEB_PORTS = (HTTP_PORT, TLS_PORT)
HOSTS_OWN_NAMES = ("localhost", "127.0.0.1", "0.0.0.0", "::1", "::")
LOOPBACK = ("127.0.0.1", "::1")
MAX_PATTERNS = 1000  # unlike other rules, those under one domain are tried one by one

# A name in lower case, with no port. Four labels of this length cannot make it too long.
_USUAL_RULE = re.compile(r"(?:\*\.|=)?+(?:[a-z0-9_-]{1,55}+\.){1,4}+[a-z][a-z0-9_-]{0,24}+")


class Verdict(Struct, frozen=True):
    allowed: bool
    reason: str
    rule: str | None = None
    fix: str | None = None  # the option that would turn a refusal round
    names_port: bool = False  # the rule opens this very port, for any protocol
    inspected: Scheme | None = None  # each request has yet to be judged

    def __bool__(self) -> bool:  # or `if verdict:` would pass a refusal
        return self.allowed


class Rule(Struct, frozen=True):
    text: str
    host: str
    port: int | None
    covers: Literal["both", "subdomains", "itself"]
    only: int | None = None  # the one web port that its scheme leaves
    pattern: str | None = None  # which subdomains of `host`, if not all. Then `host` may be empty

    def opens(self, port: int) -> bool:
        return port == self.port if self.port else port in WEB_PORTS and self.only in (None, port)

    def closes(self, port: int | None) -> bool:
        """As a block. With no port, whether it closes them all."""
        return (self.port or self.only) in (None, port)

    def includes(self, other: "Rule") -> bool:
        """Whether it opens all the ports that the other does."""
        return self.port == other.port and self.only in (None, other.only)


def unusual_rules(texts: Iterable[str]) -> Iterator[str]:
    """All but those that are plainly valid, which is many times quicker to tell than to parse them."""
    return filterfalse(_USUAL_RULE.fullmatch, texts)


@lru_cache(1024)
def parse_rule(text: str) -> Rule:
    covers: Literal["both", "subdomains", "itself"] = "both"
    authority, only = text, None
    for scheme, usual in DEFAULT_PORTS.items():
        if text.lower().startswith(f"{scheme}://"):
            authority, only = text.partition("://")[2].removesuffix("/"), usual
    if "/" in authority:
        raise ValueError(f"{text!a} has a path, or a scheme but http and https; give the host, or use --allow-urls")
    if not authority.isascii():
        raise ValueError(f"{text!a} is not ASCII; write the name in its xn-- form")
    if only and re.search(r":[0-9]+\Z", authority):
        raise ValueError(f"{text!a} has a scheme and a port; a port is open to any protocol, so drop the scheme")
    if "*" in authority.removeprefix("*."):
        return _parse_pattern(text, authority, only)
    if authority.startswith("*."):
        covers, authority = "subdomains", authority[2:]
    elif authority.startswith("="):
        covers, authority = "itself", authority[1:]
    host, port = parse_authority(authority)
    if is_address(host):
        if covers == "subdomains":
            raise ValueError(f"{text!a} is an address, which has no subdomains")
    elif "." not in host and covers == "both":
        exact = text.replace("://", "://=") if only else f"={text}"
        raise ValueError(f"{text!a} is not a domain; write '{exact}' for a host of that very name")
    return Rule(text, host, port, covers, only)


def _parse_pattern(text: str, authority: str, only: int | None) -> Rule:
    """A * stands for any text, dots too."""
    pattern = authority.partition(":")[0].lower().removesuffix(".")
    labels = pattern.split(".")
    if not re.search("[a-z]", pattern) or labels.count("*") > max(1, len(labels) // 2):
        raise ValueError(f"{text!a} has too wide a wildcard; give more of the name, as in *.example.com")
    try:
        port = parse_authority(authority.replace("*", "x"))[1]
    except ValueError:
        raise ValueError(f"{text!a} is not a host name with wildcards, such as api-*.example.com") from None
    return Rule(text, pattern.rpartition("*")[2].partition(".")[2], port, "subdomains", only, pattern)


class RuleSet:
    """Most rules are found by their text, and parsed only when a host meets them."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = set(texts)
        self._by_host: dict[str, list[Rule]] = {}
        if _needs_parsing(" ".join(texts)):
            for text in filter(_needs_parsing, texts):
                self._texts.discard(text)
                self._by_host.setdefault((rule := parse_rule(text)).host, []).append(rule)

    def covering(self, host: str) -> Iterator[Rule]:
        """The rules for this host, whatever their port, most specific first."""
        whole, mark, excluded = host, "=", "subdomains"
        while self._texts or self._by_host:
            for rule in self._by_host.get(host, ()):
                if rule.covers != excluded and (not rule.pattern or _is_like(whole, rule.pattern)):
                    yield rule
            if not host:
                return
            for text in (mark + host, host):
                if text in self._texts:
                    yield parse_rule(text)
            host, mark, excluded = host.partition(".")[2], "*.", "itself"


def _needs_parsing(texts: str) -> bool:
    """Whether any of these rules, which spaces part, cannot be found by its text."""
    if "*" in texts and texts.count("*") != f" {texts}".count(" *."):
        return True
    return ":" in texts or ". " in texts or texts[-1:] == "." or texts != texts.lower()


def _is_like(host: str, pattern: str) -> bool:
    return fnmatchcase(host, pattern) and not is_address(host)


class Rules:
    def __init__(self, policy: FirewallPolicy) -> None:
        self._allowed = RuleSet(policy.allowed)
        self._blocked = RuleSet(policy.blocked)
        self._proxy_only = policy.proxy_only
        self._credentials = policy.credentials
        self._host_ports, self._containers = policy.host_ports, policy.containers
        self._urls: dict[str, list[UrlRule]] = {}
        for rule in map(parse_url_rule, policy.urls):
            self._urls.setdefault(rule.host, []).append(rule)

    def url_rules_for(self, host: str) -> list[UrlRule]:
        rules = list(self._urls.get(host, ()))
        while self._urls and (host := host.partition(".")[2]):
            rules += self._urls.get(f"*.{host}", ())
        return rules

    def credentials_for(self, to: Destination) -> list[Credential]:
        return [credential for credential in self._credentials if (credential.host, credential.port) == to]

    def nearby(self, to: Destination) -> list[str]:
        """The addresses of a container, or of the host, if the policy names it. They need no lookup and no guard."""
        if to.host in self._containers:
            return [self._containers[to.host]]
        is_open = to.host == HOST_GATEWAY and any(first <= to.port <= last for first, last in self._host_ports)
        return [*LOOPBACK] if is_open else []

    def decide(self, to: Destination) -> Verdict:
        if (refusal := self._forbid(to.host, to.port)) is not None:
            return refusal
        if self.nearby(to):
            return self._decide_nearby(to)
        if (inspected := self._decide_inspection(to)) is not None:
            return inspected
        web_rule = None
        for rule in self._allowed.covering(to.host):
            if rule.port == to.port:
                return Verdict(True, f"allowed by {rule.text}", rule.text, names_port=True)
            if rule.opens(to.port):
                web_rule = web_rule or rule
        if web_rule:
            return Verdict(True, f"allowed by {web_rule.text}", web_rule.text)
        return _no_rule(to.host, to.port)

    def _decide_nearby(self, to: Destination) -> Verdict:
        is_host = to.host not in self._containers
        for other_name in HOSTS_OWN_NAMES if is_host else self.nearby(to):
            if provider := provider_at(self._proxy_only, other_name, to.port):
                return _only_by_proxy(provider, other_name)
        if (inspected := self._decide_inspection(to)) is not None:
            return inspected
        rule = f"host port {to.port}" if is_host else f"container {to.host}"
        return Verdict(True, f"allowed as {rule}", rule, names_port=True)

    def _decide_inspection(self, to: Destination) -> Verdict | None:
        """URL rules alone decide a host's web ports, or a wider rule would undo them."""
        if credentials := self.credentials_for(to):
            return Verdict(True, f"inspected, for {credentials[0].variable}", inspected="https")
        rules = self.url_rules_for(to.host)
        for rule in rules:
            if rule.port == to.port:
                return Verdict(True, "inspected, for its URL rules", rule.text, inspected=rule.scheme)
        for scheme, port in DEFAULT_PORTS.items() if rules else ():
            if port == to.port:
                return Verdict(False, f"none of its URL rules is for {scheme}", fix=option_for("", scheme, to, ""))
        return None

    def decide_lookup(self, host: str) -> Verdict:
        """A name resolves if a rule opens any port of it."""
        if (refusal := self._forbid(host, None)) is not None:
            return refusal
        if host in self._containers or (host == HOST_GATEWAY and self._host_ports):
            return Verdict(True, "the policy names it")
        for text in (rule.text for rules in (self._allowed.covering(host), self.url_rules_for(host)) for rule in rules):
            return Verdict(True, f"allowed by {text}", text)
        for credential in self._credentials:
            if credential.host == host:
                return Verdict(True, f"allowed for {credential.variable}")
        return _no_rule(host, None)

    def _forbid(self, host: str, port: int | None) -> Verdict | None:
        for rule in self._blocked.covering(host):
            if rule.closes(port):
                return Verdict(False, f"blocked by {rule.text}", rule.text)
        for pattern, provider in self._proxy_only.items():
            if is_proxy_only(pattern, host, port):
                return _only_by_proxy(provider, pattern)
        return None


def _only_by_proxy(provider: str, pattern: str) -> Verdict:
    reason = "a model provider is reachable only through the LLM proxy"
    return Verdict(False, reason, pattern, f"--llm {provider}, and the base URL that it sets")


def provider_at(proxy_only: dict[str, str], host: str, port: int) -> str | None:
    """Whose upstream is at this very port."""
    return proxy_only.get(host if port in WEB_PORTS else f"{host}:{port}")


def is_proxy_only(pattern: str, host: str, port: int | None) -> bool:
    start, star, end = pattern.partition("*")
    return (host.startswith(start) and host.endswith(end)) if star else pattern in (host, f"{host}:{port}")


def _no_rule(host: str, port: int | None) -> Verdict:
    if host == HOST_GATEWAY:
        return Verdict(False, "no rule allows it", fix=f"--host-gateway-ports {port}" if port else None)
    rule = bracketed(host) if "." in host or ":" in host else f"={host}"
    if port not in (None, *WEB_PORTS):
        rule += f":{port}"
    return Verdict(False, "no rule allows it", fix=f"--allow-domains {rule}")


def decide_claim(to: Destination, claimed: str | None, field: str) -> Verdict | None:
    """Refuse a connection whose SNI or Host names another site, which a shared server would then serve."""
    if claimed == to.host or (claimed is None and is_address(to.host)):
        return None
    if claimed is None:
        return Verdict(False, f"it gave no {field}")
    return Verdict(False, f"its {field} names another host, {claimed}")

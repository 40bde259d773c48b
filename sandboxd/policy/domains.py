"""A policy's allowed and blocked entries, checked, with each ecosystem's name replaced by its hosts."""

import re
from collections.abc import Mapping

from firewall.rules import MAX_PATTERNS, Rule, parse_rule, unusual_rules
from sandboxd.policy.ecosystem_hosts import EXCEPTIONS, HOSTS, SHARED_HOSTING
from sandboxd.policy.model import Invalid, Location, Registry
from sandboxd.policy.nearest import nearest
from sandboxd.policy.network_model import Network
from sandboxd.policy.registries import FAMILIES, UNLISTED

NAME = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_TOO_WIDE = {
    mark + top.split(".", labels)[-1] for top in SHARED_HOSTING for labels in range(4) for mark in ("", "*.")
} - {top.rpartition(".")[2] for top in SHARED_HOSTING}
_ALSO_CALLED = {
    name: ecosystem
    for ecosystem, names in {
        "python": "pip pypi uv conda poetry",
        "node": "npm yarn pnpm nodejs javascript js typescript",
        "rust": "cargo crates",
        "java": "maven gradle jvm",
        "go": "golang",
        "ruby": "gem gems rubygems",
        "dotnet": "nuget csharp",
        "containers": "docker",
        "linux-distros": "apt debian ubuntu",
    }.items()
    for name in names.split()
}


def ecosystems(operators: Mapping[str, list[str]], registries: Mapping[str, Registry]) -> dict[str, list[str]]:
    """An operator's list adds to the one of its name."""
    lists = {name: [*HOSTS.get(name, ()), *operators.get(name, ())] for name in sorted({*HOSTS, *operators})}
    for name, family in FAMILIES.items():
        if registry := registries.get(family):
            lists[name] += map(str, registry.hosts)
    return lists


class Domains:
    def __init__(self, network: Network, operators: Mapping[str, list[str]], learnt: Mapping[str, Registry]) -> None:
        self._operators, self._learnt = operators, learnt
        self._patterns: dict[str, list[Rule]] = {"allowed": [], "blocked": []}
        self.allowed, self.names = self._expand(network.allowed, "allowed")
        self.blocked = self._expand(network.blocked, "blocked")[0]
        excepted = [host for name in self.names for host in EXCEPTIONS.get(name, ())]
        self.blocked += (host for host in excepted if {host, f"={host}"}.isdisjoint(network.allowed))
        families = {FAMILIES[name] for name in self.names if name in FAMILIES}
        self.mirrors = [str(host) for family in families if family in learnt for host in learnt[family].mirrors]
        wide = _TOO_WIDE.intersection(" ".join(network.allowed).lower().replace(":", " ").replace("/", " ").split())
        wide |= {rule.text for rule in self._patterns["allowed"] if "." not in rule.host or rule.host in _TOO_WIDE}
        self.notes = [
            f"{text} covers names that anyone can have, and so send your data to; name the exact host if you can"
            for text in sorted(wide)
        ]
        self.notes += (
            f"`{family}` opens no registry, since none of its package managers was found"
            for family in sorted(families.intersection(UNLISTED))
            if family not in operators and not (family in learnt and learnt[family].hosts)
        )

    def _expand(self, entries: list[str], key: str) -> tuple[list[str], list[str]]:
        """The rules, and the ecosystems that were named."""
        words: dict[str, list[str]] = {}
        lists: dict[str, list[str]] = {}
        for entry in unusual_rules(entries):
            if NAME.fullmatch(name := entry.lower()):
                lists = lists or ecosystems(self._operators, self._learnt)
                words[entry] = lists.get(name, [])
            try:
                if entry not in words:
                    self._count_pattern(parse_rule(entry), key)
                elif name not in lists:
                    raise ValueError(_unknown(name, lists))
            except ValueError as error:
                at: Location = ("policy", "network", key, entries.index(entry))
                raise Invalid(at, str(error)) from None
        if not words:
            return list(entries), []
        return [rule for entry in entries for rule in words.get(entry, (entry,))], [word.lower() for word in words]

    def _count_pattern(self, rule: Rule, key: str) -> None:
        if rule.pattern:
            self._patterns[key].append(rule)
        if len(self._patterns[key]) > MAX_PATTERNS:
            raise ValueError(f"more than {MAX_PATTERNS:,} rules have a * that is not a leading '*.'")


def _unknown(name: str, lists: Mapping[str, object]) -> str:
    if name == "localhost":
        return "a jail's own localhost needs no rule; for a port of the host's, use --allow-host-ports"
    meant = nearest(name, [*lists, *_ALSO_CALLED])
    return (
        f"{name!r} is not a domain or an ecosystem; the nearest is {_ALSO_CALLED.get(meant, meant)}, and "
        f"`sandboxd ecosystems` lists them all. For a host of that very name, write '={name}'"
    )

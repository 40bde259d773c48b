"""Makes the agent's text safe to publish on GitHub."""

import re
from dataclasses import dataclass

from proxy.mcp.github.prose import clean


@dataclass(frozen=True)
class Rules:
    hosts: tuple[str, ...] = ()
    mentions: frozenset[str] = frozenset()
    max_mentions: int = 50
    repository: str | None = None
    references: tuple[str, ...] | None = None
    closing_keywords: int = 0


def markdown(text: str, rules: Rules, limit: int) -> str:
    def link(url: re.Match[str]) -> str:
        return url[0] if any(f".{url[1]}".endswith(f".{host}") for host in rules.hosts) else "(link removed)"

    text = re.sub(r"https?://([^/\s)]*)[^\s)]*", link, clean(text))
    text = re.sub(r"(?<![\w`])@([\w/-]+)", lambda m: m[0] if m[1].lower() in rules.mentions else f"`{m[0]}`", text)
    return text[:limit].strip()


def line(text: str, rules: Rules, limit: int) -> str:
    return markdown(" ".join(text.split()), rules, limit)


def commit_message(text: str, rules: Rules, limit: int) -> str:
    return markdown(text, rules, limit)


def is_visible(text: str) -> bool:
    return clean(text.replace("<", "")) == text.replace("<", "") and not re.search("[\t\r\n]", text)


def literal(text: str) -> str:
    return "`" + " ".join(clean(text).replace("`", "'").replace("|", "\\|").split()) + "`"

"""Which repositories may be read."""

import asyncio
import re
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from proxy.mcp.github.api import Api
from proxy.mcp.github.rules import GitHubRules
from proxy.mcp.guard import Denied

_NAME = re.compile(r"[a-z0-9_-]{1,100}/(?!\.\.?\Z)[a-z0-9_.-]{1,100}")
_WIDEN = "the workflow's author can widen tools.github.allowed-repos"


class Repository(NamedTuple):
    name: str  # its present one, in lower case
    is_private: bool
    default_branch: str


class Scope:
    def __init__(self, rules: GitHubRules, api: Api) -> None:
        self.patterns, self._public_only, self._api = rules.repos, rules.public_only, api
        self._withheld = rules.withheld_repos
        self.private_denial: Denied | None = None

    @property
    def bars_private(self) -> bool:
        return self._public_only or self.private_denial is not None

    @property
    def is_narrowed(self) -> bool:
        return self.bars_private or self.patterns is not None or bool(self._withheld)

    def refusal_of_private(self) -> Denied:
        """The same for what is private and what is absent, and so it names neither."""
        if denial := self.private_denial:
            return denial.with_traceback(None)  # or each raise would lengthen it
        if self._withheld:
            return Denied("that is private, absent, outside allowed-repos, or could show what is only for enclaves")
        return Denied("that is private, absent or outside allowed-repos", _WIDEN)

    async def withheld_names(self) -> list[str]:
        """The present names of the enclaves' repositories that the token can see. The policy may have older ones."""
        return [found.name for found in await asyncio.gather(*map(self.look_up, self._withheld)) if found]

    async def permits(self, name: str, is_private: bool) -> bool:
        return self._allows(name, is_private) and not await self._withholds(name.lower())

    async def _withholds(self, name: str) -> bool:
        return bool(self._withheld) and (name in self._withheld or name in await self.withheld_names())

    def _allows(self, name: str, is_private: bool) -> bool:
        is_listed = self.patterns is None or any(fnmatchcase(name.lower(), each) for each in self.patterns)
        return is_listed and not (is_private and self.bars_private)

    async def admit(self, name: str) -> Repository:
        if not name.isascii() or not _NAME.fullmatch(name := name.lower()):
            raise Denied(f"{name[:80]!r} is not a repository's name", "give its owner and its name")
        if name in self._withheld:
            raise _only_for_enclaves(name)
        if not self._allows(name, is_private=False):
            raise Denied(f"{name} is not in allowed-repos", _WIDEN)
        found = await self.look_up(name)
        if self.bars_private and (not found or found.is_private):
            raise self.refusal_of_private()
        found = found or _unknown(name)
        if await self._withholds(found.name):
            raise _only_for_enclaves(name)
        if not self._allows(found.name, found.is_private):
            raise Denied(f"{name} has moved to a name that is not in allowed-repos", _WIDEN)
        return found

    async def admitted(self, name: str) -> Repository | None:
        """For a repository that a result names."""
        if not await self.permits(name := name.lower(), is_private=False):
            return None
        found = await self.look_up(name) or (
            _unknown(name) if _NAME.fullmatch(name) and not self.bars_private else None
        )
        return found if found and await self.permits(found.name, found.is_private) else None

    async def look_up(self, name: str) -> Repository | None:
        return await self._api.remember(self._learn_repository, name) if _NAME.fullmatch(name) else None

    async def _learn_repository(self, name: str) -> Repository | None:
        if not (found := await self._api.find(f"/repos/{name}")):
            return None
        is_public = found["private"] is False and found.get("visibility", "public") == "public"
        return Repository(found.get("full_name", name).lower(), not is_public, found.get("default_branch", "HEAD"))


def _only_for_enclaves(name: str) -> Denied:
    return Denied(f"{name} is only for enclaves", "ask about it with the enclave tools")


def _unknown(name: str) -> Repository:
    """For a run that may read what is private. Its text is then judged as in a public one, which is the stricter."""
    return Repository(name, is_private=False, default_branch="HEAD")


def refuse_climbing(text: str) -> None:
    """What goes into a URL's path could otherwise lead from one repository to another."""
    if ".." in re.split(r"[/\\?#;]", unquote(unquote(text))):
        raise Denied("a path or a name may not hold '..'")

"""Confines a search before it is sent. Filtering its results is too late: their number and order are answers too."""

import re

from proxy.mcp.github.scope import Scope
from proxy.mcp.guard import Denied

MAX_QUERY_CHARACTERS = 2000

_WORD = re.compile(r'[()]|(?:"[^"]*"|[^\s()"])+')
_PLACE = re.compile(r"(?i)(?<![\w.-])(repo|org|user|owner):(\S*)")
_NAME_ONE = "name a repository with repo:OWNER/NAME"


async def confine(scope: Scope, query: str, *, is_for_code: bool = False, is_advanced: bool = False) -> str:
    """Side by side, places are alternatives, except in GitHub's advanced search."""
    if not scope.is_narrowed:
        return query
    if len(query) > MAX_QUERY_CHARACTERS or query.count('"') % 2 or '\\"' in query:
        raise Denied(f"a search has at most {MAX_QUERY_CHARACTERS} characters, and its quotes come in plain pairs")
    if scope.bars_private and re.search(r"(?i)(is|visibility):\S*(private|internal)", query):
        raise scope.refusal_of_private()
    has_owner = False
    # Each place could widen the search, wherever it stands.
    for kind, value in _PLACE.findall(re.sub("[()]", " ", query.replace('"', ""))):
        if kind.lower() == "repo":
            await scope.admit(value)
        elif scope.patterns is None or f"{value.lower()}/*" in scope.patterns:
            has_owner = True
        else:
            raise Denied(f"allowed-repos does not hold all of {value[:80]}/*", _NAME_ONE)
    # Its own places are repeated in front, where GitHub cannot take them for part of something else.
    places = [word for word in _required_words(query) if re.fullmatch(r"(repo|org|user):[\w./-]+", word, re.ASCII)]
    if not places and scope.patterns is not None:
        places = await _places(scope, scope.patterns)
    is_wide = has_owner or not places or not all(place.startswith("repo:") for place in places)
    if scope.bars_private and is_wide and is_for_code:
        raise Denied("a search of code cannot be limited to public repositories", _NAME_ONE)
    front = [f"({' OR '.join(places)})"] if is_advanced and len(places) > 1 else places
    return " ".join([*front, *["is:public"] * (scope.bars_private and is_wide), query])


def _required_words(query: str) -> list[str]:
    """Those that every result must match."""
    depth, previous, required = 0, "", []
    for word in _WORD.findall(query):
        depth += (word == "(") - (word == ")")
        if depth < 0 or (depth == 0 and word == "OR") or word.startswith("@"):  # @NAME is short for user:NAME
            raise Denied(
                "this search could reach past the allowed repositories", "put OR in parentheses, and @NAME in quotes"
            )
        if depth == 0 and previous != "NOT":
            required.append(word)
        previous = word
    return required


async def _places(scope: Scope, patterns: tuple[str, ...]) -> list[str]:
    places = [f"user:{pattern[:-2]}" for pattern in patterns if pattern.endswith("/*")]
    places += [f"repo:{found.name}" for each in patterns if "*" not in each and (found := await scope.admitted(each))]
    if not places or any(re.search(r"[^/]\*", pattern) for pattern in patterns):
        raise Denied("allowed-repos cannot be put as a search", _NAME_ONE)
    return places

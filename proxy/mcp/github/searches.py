"""Confines a search before it is sent. Filtering its results is too late: their number and order are answers too."""

import re
from itertools import pairwise

from proxy.mcp.github.scope import Scope
from proxy.mcp.guard import Denied

MAX_QUERY_CHARACTERS = 2000
MAX_ALTERNATIVES = 20

_WORD = re.compile(r'[()]|(?:"[^"]*"|[^\s()"])+')
_PLACE = re.compile(r"(?i)(?<![\w.-])(repo|org|user|owner):(\S*)")
_STRAYS = "this search could reach past the allowed repositories"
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
    words, cuts = _outline(query)
    places = list(dict.fromkeys(word for word in words if re.fullmatch(r"(repo|org|user):[\w./-]+", word, re.ASCII)))
    if not places and scope.patterns is not None:
        places = await _places(scope, scope.patterns)
    is_wide = has_owner or not places or not all(place.startswith("repo:") for place in places)
    if scope.bars_private and is_wide and is_for_code:
        raise Denied("a search of code cannot be limited to public repositories", _NAME_ONE)
    front = [f"({' OR '.join(places)})"] if is_advanced and len(places) > 1 else places
    front = [*front, *["is:public"] * (scope.bars_private and is_wide)]
    if is_wide:
        front += [f"-repo:{name}" for name in await scope.withheld_names()]
    # In advanced search, what follows an OR is free of what came before it. The older search has no parentheses.
    return " ".join(" ".join([*front, query[start:end].strip()]) for start, end in pairwise([0, *cuts, len(query)]))


def _outline(query: str) -> tuple[list[str], list[int]]:
    """Outside parentheses: the words that are not negated, and where each OR ends."""
    depth, previous, words, cuts = 0, "", [], []
    for found in _WORD.finditer(query):
        word = found[0]
        depth += (word == "(") - (word == ")")
        if depth < 0 or word.startswith("@"):  # @NAME is short for user:NAME
            raise Denied(_STRAYS, "pair its parentheses, and put @NAME in quotes")
        if depth == 0 and word.upper() == "OR":
            cuts.append(found.end())
        elif depth == 0 and previous != "NOT":
            words.append(word)
        previous = word
    if depth and re.search(r"(?i)\bOR\b", query):  # GitHub might take the parenthesis for text
        raise Denied(_STRAYS, "pair its parentheses")
    if len(cuts) >= MAX_ALTERNATIVES:
        raise Denied(f"a search has at most {MAX_ALTERNATIVES} alternatives")
    return words, cuts


async def _places(scope: Scope, patterns: tuple[str, ...]) -> list[str]:
    places = [f"user:{pattern[:-2]}" for pattern in patterns if pattern.endswith("/*")]
    present = [each for each in patterns if await scope.look_up(each)]
    places += [f"repo:{found.name}" for each in present if (found := await scope.admitted(each))]
    if not places or any(re.search(r"[^/]\*", pattern) for pattern in patterns):
        raise Denied("allowed-repos cannot be put as a search", _NAME_ONE)
    return places

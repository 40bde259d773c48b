"""Searching issues and pull requests, by the commonest qualifiers. Words are matched as substrings."""

import shlex

from lab.hub.state import Json, Refused, World


def threads(world: World, query: str) -> list[Json]:
    try:
        terms = shlex.split(query.lower())
    except ValueError:
        raise Refused(422, "The search query contains invalid syntax.") from None
    places = [term[3:] for term in terms if term.startswith("in:")] or ["title", "body"]
    everything = (each for held in world.repositories.values() for each in held.of_kind("Issue", "PullRequest"))
    return [each for each in everything if all(_holds(each, term, places) for term in terms)]


def _holds(thread: Json, term: str, places: list[str]) -> bool:
    if term.startswith("-"):
        return not _holds(thread, term[1:], places)
    kind, login = "issue" if thread["_kind"] == "Issue" else "pr", thread["user"]["login"]
    facts = {
        "in": places,
        "is": [kind, thread["state"], *["draft"] * bool(thread.get("draft"))],
        "type": [kind],
        "state": [thread["state"]],
        "repo": [thread["_repository"].name.lower()],
        "org": [thread["_repository"].name.lower().partition("/")[0]],
        "label": [each["name"].lower() for each in thread["labels"]],
        "author": [f"app/{login.removesuffix('[bot]')}" if login.endswith("[bot]") else login],
    }
    qualifier, _, value = term.partition(":")
    if qualifier in facts and value:
        return value in facts[qualifier]
    return any(term in (thread[place] or "").lower() for place in places)

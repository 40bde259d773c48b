"""Arguments, options and checks that several types share."""

from fnmatch import fnmatchcase
from typing import Literal

from sandboxd.outputs.declaration import Argument, Check, Expiry, Option, choice, names, text
from sandboxd.outputs.item import Item, Rejected

LOGIN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,38}(\[bot\])?"
NODE_ID = r"[A-Za-z0-9_=-]{4,200}"
BRANCH = r"[^\s~^:?*\[\\]+"

OPERATION = choice("How the text joins what is there.", "append prepend replace replace-island")
NEW_THING = {
    "title-prefix": text("Put before each title"),
    "labels": names("Added to each", []),
    "allowed-labels": names("Those that the agent may add. Default: any"),
    "expires": Option(
        Expiry, False, "Close it after this many days, or `3h`, `2w`, `1m` (months) or `1y`. `true` is 7 days"
    ),
    "duplicates": Option(
        Literal["flag", "skip", "allow"],
        "flag",
        "A [copy of an open one](coordination.md#duplicates) is not written, and a likely one is flagged. "
        "`skip` writes neither; `allow` does not look",
    ),
}
CHOICE_OF_NAMES = {
    "allowed": names("Patterns. Default: any"),
    "blocked": names("Patterns, which win over `allowed`", []),
}


def labels(required: bool = False) -> Argument:
    return Argument("list", "Names of labels.", required, length=64, pattern=r"[^\n<>]+")


def logins(description: str) -> Argument:
    return Argument("list", description, pattern=f"@?{LOGIN}")


def matches(name: str, patterns: list[str]) -> bool:
    """Only `*` is special, since a bot's login has brackets."""
    return any(fnmatchcase(name.lower(), each.lower().replace("[", "[[]").replace("?", "[?]")) for each in patterns)


def among(argument: str, allowed: str = "allowed") -> Check:
    """Its value, or each of them, must match that option and not `blocked`."""

    def check(item: Item) -> None:
        given, patterns = item.fields.get(argument, []), getattr(item.options, allowed.replace("-", "_"))
        for name in [given] if isinstance(given, str) else given:
            if matches(name, getattr(item.options, "blocked", [])):
                raise Rejected(f"{argument}: the policy blocks {name!r}")
            if patterns is not None and not matches(name, patterns):
                raise Rejected(f"{argument}: {name!r} is not allowed; choose from {', '.join(patterns) or 'nothing'}")

    return check


def one_of(*arguments: str) -> Check:
    def check(item: Item) -> None:
        if not any(name in item.fields for name in arguments):
            raise Rejected(f"give at least one of {', '.join(arguments)}")

    return check


def or_option(argument: str) -> Check:
    """The option of the same name is its default."""

    def check(item: Item) -> None:
        if (default := getattr(item.options, argument)) is not None:
            item.fields.setdefault(argument, default)

    return check


def switched(*arguments: str) -> Check:
    """Each has an option of its name. If the policy turns any on, the rest are off."""

    def check(item: Item) -> None:
        switches = {name: getattr(item.options, name) for name in arguments}
        on = [name for name, value in switches.items() if value or (value is None and not any(switches.values()))]
        for name in arguments:
            if name in item.fields and name not in on:
                raise Rejected(f"the policy does not let {name} be changed; it lets {', '.join(on) or 'nothing'}")

    return check


def switch(what: str) -> Option:
    return Option(bool | None, None, f"Whether {what} may change. If any such key is on, the rest are off")


def dress(item: Item) -> None:
    """Adds the policy's prefix and labels."""
    among("labels", "allowed-labels")(item)
    fields, prefix = item.fields, item.options.title_prefix or ""
    if not fields["title"].startswith(prefix):
        fields["title"] = (prefix + fields["title"])[:256]  # GitHub's limit
    if merged := [*dict.fromkeys([*item.options.labels, *fields.get("labels", ())])]:
        fields["labels"] = merged

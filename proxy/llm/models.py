"""Which model a call gets, and whether it may. No I/O."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from http import HTTPStatus

from proxy.llm.policy import ModelRules
from proxy.llm.refusal import Refused

# What clouds and gateways put before a model's own name: "us.anthropic.", "models/", "openai/".
_PREFIX = re.compile(r".*/|(?:[a-z-]+\.)+(?=[a-z])")
_DATE = re.compile(r"20\d\d-?\d\d-?\d\d|(?<!\d)\d\d(?:\d\d|-\d\d|-20\d\d)(?!\d)")
_ALSO_CALLED = {"gemini": "google", "vertex": "google"}  # in gh-aw's aliases
MAX_ALIAS_DEPTH = 20


class NeedsList(Exception):
    """Choose again once `Models.listed` has this provider."""


def matches(pattern: str, provider: str, model: str) -> bool:
    """`pattern` is a glob, in any case, for MODEL or PROVIDER/MODEL."""
    pattern, model = pattern.lower(), model.lower()
    return fnmatchcase(model, pattern) or fnmatchcase(f"{provider}/{model}", pattern)


class Models:
    def __init__(self, rules: ModelRules, providers: list[str]) -> None:
        self._rules = rules
        self._aliases = {name.lower(): targets for name, targets in rules.aliases.items()}
        self._providers = providers
        self.listed: dict[str, list[str] | None] = {}  # what each provider says that it has

    def choose(self, provider: str, asked: str) -> str:
        """An alias stands for the first of its targets that is this provider's and is allowed."""
        targets = self._targets(provider, asked.lower())
        model = next((target for target in targets if not self._objection(provider, target)), asked)
        self.check(provider, targets[0] if targets and model == asked else model)
        return model

    def allowed(self, provider: str, models: list[str]) -> list[str]:
        return [model for model in models if not self._objection(provider, model)]

    def _targets(self, provider: str, alias: str) -> list[str]:
        if alias not in self._aliases:
            return []
        reached = [*self._expand(alias, {alias}, MAX_ALIAS_DEPTH)]
        if not any("*" in target for group in reached for target in group):
            names = [name for group in reached for name in group] if self._rules.always_nest else self._aliases[alias]
            return self._own(provider, names)
        groups = [own for group in reached if (own := self._own(provider, group))]
        if not groups:
            return []
        if (listed := self.listed.get(provider)) is None:
            raise NeedsList
        if alias in map(str.lower, listed):  # gh-aw has aliases such as gpt-5.4 for gpt-5.4*
            return []
        targets = []
        for group in groups:
            found = (model for model in listed if any(fnmatchcase(model.lower(), each.lower()) for each in group))
            targets += sorted(found, key=_newness, reverse=True) if "*" in group[0] else group
        return targets

    def _expand(self, alias: str, seen: set[str], depth: int) -> Iterator[list[str]]:
        """Its targets in order, through other aliases. Each alias's patterns count as one, in the first one's place."""
        patterns = [target for target in self._aliases[alias] if "*" in target]
        for target in self._aliases[alias]:
            if "*" in target:
                yield patterns
                patterns = []
            elif (other := target.lower()) not in self._aliases or other == alias:
                yield [target]
            elif other not in seen and depth:
                seen.add(other)
                yield from self._expand(other, seen, depth - 1)

    def _own(self, provider: str, targets: list[str]) -> list[str]:
        own = []
        for target in targets:
            owner, _, name = target.partition("/")
            if name and owner in (provider, _ALSO_CALLED.get(provider)):
                own.append(name)
            elif owner not in self._providers:
                own.append(target)
        return own

    def check(self, provider: str, model: str) -> None:
        if objection := self._objection(provider, model):
            raise objection

    def _objection(self, provider: str, model: str) -> Refused | None:
        for pattern in self._rules.blocked:
            if matches(pattern, provider, model) or matches(pattern, provider, _PREFIX.sub("", model.lower().strip())):
                return Refused(HTTPStatus.FORBIDDEN, f"the model {model!a} is blocked by {pattern}")
        allowed = self._rules.allowed
        if allowed is not None and not any(matches(pattern, provider, model) for pattern in allowed):
            return Refused(HTTPStatus.FORBIDDEN, f"the model {model!a} is not allowed", f"--allow-models {model}")
        return None


def _newness(model: str) -> tuple[list[int], int, str]:
    """By its version. Of two alike, the shorter name wins (gpt-5 over gpt-5-mini), and then the later date."""
    undated = _DATE.sub("", model)
    return [int(number) for number in re.findall(r"(?<!\d)\d{1,2}(?![\dbk])", undated)], -len(undated), model

"""Which model a call gets, and whether it may. No I/O."""

import re
from fnmatch import fnmatchcase
from http import HTTPStatus

from proxy.llm.policy import ModelRules
from proxy.llm.refusal import Refused

# What clouds and gateways put before a model's own name: "us.anthropic.", "models/", "openai/".
_PREFIX = re.compile(r".*/|(?:[a-z-]+\.)+(?=[a-z])")


def matches(pattern: str, provider: str, model: str) -> bool:
    """`pattern` is a glob, in any case, for MODEL or PROVIDER/MODEL."""
    pattern, model = pattern.lower(), model.lower()
    return fnmatchcase(model, pattern) or fnmatchcase(f"{provider}/{model}", pattern)


class Models:
    def __init__(self, rules: ModelRules, providers: list[str]) -> None:
        self._rules = rules
        self._aliases = {name.lower(): targets for name, targets in rules.aliases.items()}
        self._providers = providers

    def choose(self, provider: str, asked: str) -> str:
        """An alias stands for the first of its targets that is this provider's and is allowed."""
        targets = []
        for target in self._aliases.get(asked.lower(), ()):
            owner, _, name = target.partition("/")
            if owner not in self._providers or owner == provider:
                targets.append(name if owner == provider else target)
        model = next((target for target in targets if not self._objection(provider, target)), asked)
        self.check(provider, targets[0] if targets and model == asked else model)
        return model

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

"""A client's request, checked against the policy and made ready for the provider. No I/O."""

import re
from collections.abc import Collection
from urllib.parse import quote, unquote

from proxy.llm import body as bodies
from proxy.llm.dialects.base import Dialect, tier_of
from proxy.llm.models import Models
from proxy.llm.policy import ProviderTool
from proxy.llm.refusal import malformed
from proxy.llm.salting import Salt
from proxy.llm.steering import add_instruction
from proxy.llm.vetting import Vetting

MAX_MODEL_LENGTH = 300
# A token is at least a byte. This is for what providers add: their own system text, and built-in tools' definitions.
ADDED_TOKENS = 2000
# Where a request states no limit on its output: the most that any model writes, and what every model accepts.
LONGEST_ANSWER, ACCEPTED_LIMIT = 131_072, 16_384
_LONGEST_FROM_GPT_PRO = 272_000


class Question:
    def __init__(
        self,
        provider: str,
        path: re.Match[str],
        raw: bytes,
        dialect: Dialect,
        models: Models,
        granted: Collection[ProviderTool],
        salt: Salt | None = None,
    ) -> None:
        """`path` matched "METHOD /path"."""
        self.dialect, self._raw = dialect, raw
        self._body = body = bodies.parse(raw)
        for key in body:
            if key not in dialect.guarded_keys and key.casefold() in dialect.guarded_keys:
                raise malformed(f"spell {key!a} in lower case")
        self._is_changed = False
        self.path, self.asked, self.model = self._choose_model(provider, path, models)
        self.tier = tier_of(body)
        self.vetting = Vetting(() if salt else granted, dialect.classify)  # a provider's tools have caches of their own
        dialect.vet(body, self.vetting)
        if salt:
            salt.apply(dialect, body, self.path)
        for other in _other_models(body):
            models.check(provider, other[:MAX_MODEL_LENGTH].encode(errors="replace").decode())
        self.adds_usage_event = dialect.ask_for_usage(body)
        self._is_changed |= self.adds_usage_event or bool(self.vetting.removed or salt)

        self.answers, self._stated_limit = dialect.answers(body), dialect.output_limit(body)
        longest = _LONGEST_FROM_GPT_PRO if self.model.startswith("gpt") and "-pro" in self.model else LONGEST_ANSWER
        self.output_limit = longest if self._stated_limit is None else self._stated_limit
        self.is_lowered = False

    def most_input_tokens(self, context_window: int) -> int:
        by_size = len(self._raw) + ADDED_TOKENS
        return max(by_size, context_window) if self.vetting.has_unseen_input else by_size

    def lower_output(self, tokens: int) -> bool:
        """False if no useful answer would fit."""
        if self._stated_limit is None:
            tokens = min(tokens, ACCEPTED_LIMIT)
        self.output_limit, self.is_lowered, self._is_changed = tokens, True, True
        return tokens >= self.dialect.least_output and self.dialect.limit_output(self._body, tokens)

    def cap_output(self, tokens: int) -> None:
        """Of all its answers together."""
        if self.output_limit * self.answers > tokens and not self.lower_output(tokens // self.answers):
            raise malformed(f"this call cannot be held to {tokens:,} tokens of output")

    def instruct(self, text: str) -> None:
        add_instruction(self.dialect, self._body, text)
        self._is_changed = True

    def body(self) -> bytes:
        """The client's own bytes, unless the policy had to change something."""
        return bodies.serialise(self._body) if self._is_changed else self._raw

    def _choose_model(self, provider: str, found: re.Match[str], models: Models) -> tuple[str, str, str]:
        in_body, in_path = self._body.get("model"), found.groupdict().get("model")
        asked = unquote(in_path) if in_path else "" if in_body is None else in_body
        for name in (asked, in_body or ""):
            if not isinstance(name, str) or len(name) > MAX_MODEL_LENGTH or not name.isprintable():
                raise malformed(f"a model's name is printable text of up to {MAX_MODEL_LENGTH} characters")
        model, line = models.choose(provider, asked), found.string
        if in_body and in_body.removeprefix("models/") != asked and in_path:
            models.check(provider, in_body.removeprefix("models/"))  # a server could go by either
        if model != asked:
            if in_path:
                line = line[: found.start("model")] + quote(model, safe="@") + line[found.end("model") :]
            if in_body in (asked, f"models/{asked}"):
                self._body["model"], self._is_changed = in_body.removesuffix(asked) + model, True
        return line.partition(" ")[2], asked, model


def _other_models(body: bodies.Json) -> list[str]:
    """Those that a granted tool or fallback would call."""
    entries = [
        entry for key in ("tools", "fallbacks", "models") if isinstance(body.get(key), list) for entry in body[key]
    ]
    names = (entry.get("model") if isinstance(entry, dict) else entry for entry in entries)
    return [name for name in names if isinstance(name, str)]

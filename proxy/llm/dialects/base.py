"""What every dialect must say."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from proxy.llm.body import Json
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.vetting import Vetting


@dataclass
class Report:
    """What a provider has said of a call so far."""

    counts: Json = field(default_factory=dict)
    is_final: bool = False
    model: str | None = None
    tier: dict[str, str] = field(default_factory=dict)  # such as priority or fast, which have their own prices

    def update(self, counts: Any) -> bool:
        """Later events restate some totals and leave the others out, or null."""
        if not isinstance(counts, dict) or not counts:
            return False
        self.counts.update((name, value) for name, value in counts.items() if value is not None)
        return True

    def note(self, message: Json, model_key: str = "model") -> None:
        if isinstance(model := message.get(model_key), str):
            self.model = model[:200]
        self.tier |= tier_of(message)


def objects_in(value: Any) -> list[Json]:
    """Of what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def tier_of(place: Json) -> dict[str, str]:
    names = {"service_tier": "service_tier", "serviceTier": "service_tier", "speed": "speed"}
    return {names[key]: place[key][:20].lower() for key in names if isinstance(place.get(key), str)}


class Dialect(ABC):
    # The top-level keys that the proxy acts on. Some servers ignore case, so other spellings are refused.
    guarded_keys: ClassVar[frozenset[str]]
    usage_key: ClassVar[bytes] = b'"usage"'
    least_output: ClassVar[int] = 16

    @abstractmethod
    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]: ...

    @abstractmethod
    def vet(self, body: Json, vetting: Vetting) -> None: ...

    @abstractmethod
    def output_limit(self, body: Json) -> int | None:
        """Of each answer. None if the request states none."""

    @abstractmethod
    def limit_output(self, body: Json, tokens: int) -> bool:
        """False if the request makes no sense with so few."""

    def answers(self, body: Json) -> int:
        return 1

    def ask_for_usage(self, body: Json) -> bool:
        """Make sure that the reply has usage. Returns whether that adds an event that the client does not expect."""
        return False

    @abstractmethod
    def read(self, document: Json, report: Report) -> None:
        """A whole reply, or one event. Only the provider's own places count, so a model cannot report its usage."""

    @abstractmethod
    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        """With the finer counts that some prices depend on, under genai-prices' names."""

    def side_calls(self, counts: Json) -> list[tuple[str, Json]]:
        """Other models that the provider consulted, each with its own counts."""
        return []


def mend_tool_choice(body: Json, vetting: Vetting) -> None:
    """A request that chooses a tool which is gone would only be rejected."""
    choice = body.get("tool_choice")
    if not body["tools"]:
        for key in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(key, None)
    elif isinstance(choice, dict):
        names = [tool.get("name") for tool in body["tools"]]
        is_named_and_gone = "name" in choice and choice["name"] not in names
        if is_named_and_gone or str(choice.get("type")) in vetting.removed:
            del body["tool_choice"]

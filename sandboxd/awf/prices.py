"""A config's own prices. Only the operator sets any here, so a cap holds at these just if ours are no lower."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, ValidationError, convert

from proxy.llm.events import Usage
from proxy.llm.money import PER_DOLLAR
from proxy.llm.policy import DEFAULT_PRICE
from proxy.llm.prices import PriceBook
from proxy.llm.providers import PROVIDERS
from sandboxd.awf.call import Call

_BY_MODEL, _FALLBACK = "apiProxy.providers", "apiProxy.defaultAiCreditsPricing"
_KINDS = ("input", "output", "cache_read", "cache_write")
_SAMPLE = 10_000  # tokens: too few for a long context's tier


class _Model(Struct):
    cost: dict[str, Any] = {}


class _Provider(Struct):
    models: dict[str, _Model] = {}


def check(call: Call) -> None:
    is_capped = "max-ai-credits" in call.policy
    for name, compare in ((_BY_MODEL, _by_model), (_FALLBACK, _fallback)):
        if not (given := call.settings.get(name)):
            continue
        try:
            dearer = [what for what, theirs, ours in compare(given) if float(theirs) > ours * 1.000001]
        except (ValidationError, TypeError, ValueError, OverflowError) as error:
            raise call.settings.refusal(name, f"these are not prices: {str(error)[:200]}") from None
        if dearer and is_capped:
            fix = "drop the key, and have the operator set `prices`"
            raise call.settings.refusal(name, f"sandboxd charges less for {dearer[0]}, so no cap would hold; {fix}")
        call.warn(name, "does nothing: sandboxd's prices count, so the cap on credits may be met sooner")


def _fallback(given: object) -> Iterator[tuple[str, Any, float]]:
    """In dollars for a million tokens."""
    for kind, price in convert(given, dict[str, Any]).items():
        ours = DEFAULT_PRICE.output if kind == "output" else DEFAULT_PRICE.input
        yield f"an unknown model's {kind}", price or 0, ours


def _by_model(given: object) -> Iterator[tuple[str, Any, float]]:
    """In dollars for one token."""
    book = PriceBook({})
    for name, entry in convert(given, dict[str, _Provider]).items():
        provider = PROVIDERS.get({"github-copilot": "copilot", "github": "copilot", "google": "gemini"}.get(name, name))
        for model, priced in entry.models.items():
            tariff = book.tariff(name, "", provider.price_lists if provider else (), model, {})
            for kind in filter(priced.cost.get, _KINDS):
                charge = tariff.cost(Usage(**{kind: _SAMPLE}), {})
                yield f"the {kind} of {model[:80]}", priced.cost[kind], charge / PER_DOLLAR / _SAMPLE

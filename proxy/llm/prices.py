"""What a call costs, and the most that it could: by the operator's prices, else genai-prices', else a high default."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from genai_prices import Usage as PricedUsage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from proxy.llm.events import Usage
from proxy.llm.models import matches
from proxy.llm.money import PER_DOLLAR
from proxy.llm.policy import DEFAULT_PRICE, Price

LARGEST_CONTEXT = 2_000_000  # tokens, for a model whose own is not known


@dataclass(frozen=True)
class Tariff:
    prices: ModelPrice
    context_window: int = LARGEST_CONTEXT
    is_default: bool = False

    def cost(self, usage: Usage, details: Mapping[str, int]) -> int:
        totals = {
            "input_tokens": usage.input + usage.cache_read + usage.cache_write,
            "cache_read_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
            "output_tokens": usage.output,
        }
        try:
            dollars = self.prices.calc_price(PricedUsage(**totals, **{k: n for k, n in details.items() if n}))
        except ValueError:  # the details contradict the totals, or leave open how they overlap
            rates = self.highest_rates(totals["input_tokens"])
            return totals["input_tokens"] * rates[0] + usage.output * rates[1]
        return math.ceil(dollars["total_price"] * PER_DOLLAR)

    def highest_rates(self, input_tokens: int) -> tuple[int, int]:
        """For one token in and one out, whatever its kind, in a call with up to this much input."""
        rates = {"input": 0, "output": 0}
        for key, price in vars(self.prices).items():
            if key.endswith("_mtok") and price is not None:
                if isinstance(price, TieredPrices):
                    price = max([price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)])
                side = "output" if key.startswith("output") else "input"
                rates[side] = max(rates[side], math.ceil(price * (PER_DOLLAR // 1_000_000)))
        return rates["input"], rates["output"]


def _tariff_of(price: Price, is_default: bool = False) -> Tariff:
    prices = {f"{name}_mtok": getattr(price, name) for name in price.__struct_fields__}
    exact = {key: Decimal(str(value)) for key, value in prices.items() if value is not None}
    return Tariff(ModelPrice(**exact), is_default=is_default)


class PriceBook:
    def __init__(self, operators: Mapping[str, Price]) -> None:
        self._operators = operators
        self._look_up = lru_cache(256)(self._find)

    def tariff(
        self, provider: str, base_url: str, lists: tuple[str, ...], model: str, tier: Mapping[str, str]
    ) -> Tariff:
        # Some prices change with the hour.
        return self._look_up(provider, base_url, lists, model, tuple(tier.items()), int(time.time() // 60))

    def _find(
        self, provider: str, base_url: str, lists: tuple[str, ...], model: str, tier: Iterable[tuple[str, str]], _: int
    ) -> Tariff:
        for pattern, price in self._operators.items():
            if matches(pattern, provider, model):
                return _tariff_of(price)
        if info := _listed(base_url, lists, model) or _listed(base_url, lists, model.rpartition("/")[2]):
            prices = info.get_prices(datetime.now(UTC), dict(tier))
            if any(value is not None for value in vars(prices).values()):
                return Tariff(prices, info.context_window or LARGEST_CONTEXT)
        return _tariff_of(DEFAULT_PRICE, is_default=True)


def _listed(base_url: str, lists: tuple[str, ...], model: str) -> ModelInfo | None:
    """A known host's own prices come first, since it may sell another maker's model."""
    providers = get_snapshot().providers
    by_host = [each for each in providers if each.id not in lists and re.match(each.api_pattern, base_url)]
    for seller in (*by_host, *(each for name in lists for each in providers if each.id == name)):
        if info := seller.find_model(model.lower(), all_providers=providers):
            return info
    return None


def load() -> None:
    """genai-prices imports and compiles as it goes, and a confined process can import nothing."""
    PriceBook({}).tariff("", "", ("anthropic", "openai"), "gpt-4o", {}).cost(Usage(1, 1, 1, 1), {"web_searches": 1})

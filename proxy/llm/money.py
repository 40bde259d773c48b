"""Money is counted in whole billionths of a credit, so sums are exact. A credit is one US cent."""

from decimal import Decimal

NANO = 10**9
PER_DOLLAR = 100 * NANO
UNBOUNDED = 1 << 62


def from_credits(credits: float) -> int:
    return int(Decimal(str(credits)) * NANO)


def to_credits(amount: int) -> float:
    return amount / NANO

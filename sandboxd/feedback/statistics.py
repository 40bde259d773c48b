"""How sure a rate is, and whether two differ."""

from math import exp, lgamma, sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def interval(accepted: int, decided: int) -> tuple[float, float]:
    """Wilson's, at 95%. Unlike the normal one, it holds for small samples and for rates near 0 or 1."""
    centre, spread = accepted + _Z**2 / 2, _Z * sqrt(accepted * (decided - accepted) / decided + _Z**2 / 4)
    low, high = ((centre + side * spread) / (decided + _Z**2) for side in (-1, 1))
    return low if accepted else 0.0, high if accepted < decided else 1.0


def chance_of_so_few(accepted: int, decided: int, accepted_before: int, decided_before: int) -> float:
    """If nothing has changed: Fisher's exact test, one-sided."""
    good, total = accepted + accepted_before, decided + decided_before
    ways = _log_choose(total, decided)
    counts = range(max(0, good - decided_before), accepted + 1)
    return min(1.0, sum(exp(_log_choose(good, k) + _log_choose(total - good, decided - k) - ways) for k in counts))


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)

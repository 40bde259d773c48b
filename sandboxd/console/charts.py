"""Where a chart's marks lie, in percent of its plot, from the top left. charts.html draws them at any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sandboxd.console import text

MAX_DATES = 5


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str
    width: float = 0
    height: float = 0
    tone: str = "info"


@dataclass
class Chart:
    levels: list[Mark]
    dates: list[Mark]
    bars: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    limit: Mark | None = None
    line: str = ""  # an SVG's points
    band: str = ""


def bars(
    starts: Sequence[datetime], series: dict[str, tuple[str, Sequence[float]]], limit: float | None = None
) -> Chart:
    """`series` gives each unit its tone and values, which are stacked in that order."""
    totals = [sum(column) for column in zip(*(values for _, values in series.values()), strict=True)]
    highest, labels = max([*totals, limit or 0]), labels_of(starts)
    are_whole = all(isinstance(total, int) for total in totals)
    step = _round_up(max(highest / 4, are_whole) or 1)
    count = max(1, math.ceil(highest / step))
    top = step * count
    levels = [Mark(0, 100 - 100 * level / count, text.short(level * step)) for level in range(count + 1)]
    chart = Chart(levels, _dates(labels))
    slot = 100 / max(len(starts), 1)
    for index, label in enumerate(labels):
        y = 100.0
        for unit, (tone, values) in series.items():
            if height := 100 * values[index] / top:
                y -= (height := max(height, 0.7))  # or a small one would look like none
                title = f"{label}: {text.amount(values[index])} {unit}"
                chart.bars.append(Mark(slot * (index + 0.17), y, title, slot * 0.66, height, tone))
    if limit is not None:
        chart.limit = Mark(100, 100 - 100 * limit / top, f"limit {text.amount(limit)}")
    return chart


def rates(starts: Sequence[datetime], points: Sequence[tuple[float, float, float, str] | None], tone: str) -> Chart:
    """A point is a share, the ends of its interval, and words about it. None is a period with nothing to count."""
    labels = labels_of(starts)
    chart = Chart([Mark(0, 100 - level, f"{level}%") for level in range(0, 101, 25)], _dates(labels))
    known = [(100 * (index + 0.5) / len(starts), labels[index], each) for index, each in enumerate(points) if each]
    chart.dots = [Mark(x, 100 - 100 * each[0], f"{label}: {each[3]}", tone=tone) for x, label, each in known]
    line, low, high = ([f"{x:.2f},{100 - 100 * each[:3][part]:.2f}" for x, _, each in known] for part in range(3))
    chart.line, chart.band = " ".join(line), " ".join([*high, *reversed(low)])
    return chart


def labels_of(starts: Sequence[datetime]) -> list[str]:
    are_hours = len(starts) > 1 and starts[1] - starts[0] < timedelta(days=1)
    return [f"{start:%H:%M}" if are_hours else f"{start:%b} {start.day}" for start in starts]


def _dates(labels: list[str]) -> list[Mark]:
    """The newest is always among them."""
    indices = range(len(labels) - 1, -1, -math.ceil(len(labels) / MAX_DATES) or -1)
    return [Mark(100 * (index + 0.5) / len(labels), 100, labels[index]) for index in indices]


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= value)

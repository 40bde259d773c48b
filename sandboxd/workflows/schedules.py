"""Times as authors write them: fuzzy schedules, and deadlines. Each function raises ValueError."""

import hashlib
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_DAY = 24 * 60
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday".split()
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_FIELDS = (("minute", 0, 59), ("hour", 0, 23), ("day", 1, 31), ("month", 1, 12), ("weekday", 0, 6))
_NAMED = {
    "month": {name: number for number, name in enumerate(_MONTHS, 1)},
    "weekday": {name[:3]: number for number, name in enumerate(_WEEKDAYS)},
}
_STEPS = {"minutes": (5, 10, 15, 20, 30), "hours": (1, 2, 3, 4, 6, 8, 12)}  # those that divide an hour or a day
_UNITS = {"m": "minutes", "min": "minutes", "h": "hours", "d": "days", "w": "weeks", "mo": "months"}
_UNITS |= {spelling: unit for unit in _UNITS.values() for spelling in (unit, unit[:-1])}
_ALIASES = {"hourly": "every 1h", "bi-weekly": "every 2w", "tri-weekly": "every 3w"}
_FORMS = "such as `daily`, `daily around 14:00`, `weekly on monday`, `every 2h`, or a cron of five fields"
_DATES = ("%m/%d/%Y", "%d/%m/%Y", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")


def is_fuzzy(text: str) -> bool:
    return bool(re.match(r"\s*(hourly|daily|(bi-|tri-)?weekly|monthly|every)\b", text, re.IGNORECASE))


def cron(text: str, workflow_id: str) -> str:
    """A workflow keeps its time from one compilation to the next, and workflows do not all start at once."""
    if not is_fuzzy(text):
        return _checked(text)
    scatter = int.from_bytes(hashlib.sha256(workflow_id.encode()).digest()[:8])
    words, on_weekdays, rest = " ".join(text.lower().split()).partition(" on weekdays")
    words = _ALIASES.get(words + rest, words + rest)
    days = [1, 2, 3, 4, 5] if on_weekdays else []
    if found := re.fullmatch("every ([0-9]{1,4}) ?([a-z]+)", words):
        return _interval(int(found[1]), _UNITS.get(found[2]), days, scatter)
    if not days and (found := re.fullmatch(f"weekly(?: on ({'|'.join(_WEEKDAYS)}))?( .+)?", words)):
        return _at(_minute(found[2], scatter), [_WEEKDAYS.index(found[1]) if found[1] else scatter // _DAY % 7])
    if found := re.fullmatch("daily( .+)?", words):
        return _at(_minute(found[1], scatter), days)
    raise ValueError(f"{text[:60]!r} is not a schedule; write one {_FORMS}")


def _interval(count: int, unit: str | None, days: list[int], scatter: int) -> str:
    if unit in _STEPS:
        if count not in _STEPS[unit]:
            raise ValueError(f"cron cannot repeat every {count} {unit}; choose {', '.join(map(str, _STEPS[unit]))}")
        times = f"*/{count} *" if unit == "minutes" else f"{scatter % 60} */{count}"
        return f"{times} * * {'1-5' if days else '*'}"
    if (count, unit) == (1, "days"):
        return _at(scatter % _DAY, days)
    if days or not unit:
        raise ValueError(f"this interval is not one of minutes, hours or a day; write a schedule {_FORMS}")
    if (count, unit) == (1, "weeks"):
        return _at(scatter % _DAY, [scatter // _DAY % 7])
    step = count * 7 if unit == "weeks" else count
    if not 1 <= step <= (12 if unit == "months" else 31):
        raise ValueError("cron repeats within a month or a year; choose up to 31 days, 4 weeks or 12 months")
    return f"{scatter % 60} {scatter % _DAY // 60} " + (f"1 */{step} *" if unit == "months" else f"*/{step} * *")


def _at(minute: int, days: list[int]) -> str:
    """`minute` is from midnight in UTC, and an offset may have moved it to another day."""
    shift, minute = divmod(minute, _DAY)
    listed = ",".join(map(str, sorted((day + shift) % 7 for day in days))).replace("1,2,3,4,5", "1-5")
    return f"{minute % 60} {minute // 60} * * {listed or '*'}"


def _minute(window: str | None, scatter: int) -> int:
    if not window:
        return scatter % _DAY
    if found := re.fullmatch(" around (.+)", window):
        local, offset = _time(found[1])
        return local - (offset or 0) - 60 + scatter % 121
    if not (found := re.fullmatch(" between (.+?) and (.+)", window)):
        raise ValueError(f"{window.strip()[:60]!r} is not `around TIME` or `between TIME and TIME`; or write a cron")
    (start, first), (end, last) = _time(found[1]), _time(found[2])
    start -= (last or 0) if first is None else first  # one offset serves both ends
    end -= (first or 0) if last is None else last
    if not (length := (end - start) % _DAY):
        raise ValueError("the range ends where it starts; write `around TIME`")
    return start + scatter % length


def _time(text: str) -> tuple[int, int | None]:
    """In minutes, with its offset from UTC if it has one."""
    plain = text.replace("noon", "12pm").replace("midnight", "12am")
    clock = "([0-9]{1,2})(?::([0-5][0-9]))?"
    if found := re.fullmatch(f"{clock} ?([ap]m)?( utc(?:([+-]){clock})?)?", plain):
        hour, minute, half, zone, sign, hours, minutes = found.groups()
        offset = (int(hours or 0) * 60 + int(minutes or 0)) * (-1 if sign == "-" else 1)
        if (1 <= int(hour) <= 12 if half else minute and int(hour) < 24) and -12 * 60 <= offset <= 14 * 60:
            whole = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
            return whole * 60 + int(minute or 0), offset if zone else None
    raise ValueError(f"{text[:30]!r} is not a time; write one such as 14:30, 4pm, noon or 9am utc-5")


def _checked(text: str) -> str:
    if len(parts := text.split()) != len(_FIELDS):
        raise ValueError(f"{text[:60]!r} is not a schedule; write one {_FORMS}")
    for part, (name, least, most) in zip(parts, _FIELDS, strict=True):
        for entry in part.lower().split(","):
            found = re.fullmatch(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/[1-9][0-9]?)?", entry, re.ASCII)
            ends = filter(None, found.groups()) if found else ["?"]
            numbers = [int(end) if end.isdigit() else _NAMED.get(name, {}).get(end, -1) for end in ends]
            if sorted(numbers) != numbers or not all(least <= number <= most for number in numbers):
                raise ValueError(f"{part[:30]!r} is not a cron's {name}; use numbers from {least} to {most}")
    return " ".join(parts)


def deadline(text: str, compiled: str | None) -> datetime:
    """Of `stop-after`. `compiled` is the time that a relative one counts from."""
    if text.startswith("+"):
        found = re.fullmatch(r"\+" + "".join(f"(?:([0-9]{{1,4}}){unit})?" for unit in ("mo", "w", "d", "h", "m")), text)
        if not (found and any(found.groups()[:-1])):
            raise ValueError(f"{text[:30]!r} is not a span of hours or more; write one such as +25h, +1d6h or +2w")
        if not compiled:
            raise ValueError("the lock file does not say when it was compiled; run `sandboxd compile`")
        months, weeks, days, hours, minutes = (int(each or 0) for each in found.groups())
        return deadline(compiled, None) + timedelta(30 * months + 7 * weeks + days, hours=hours, minutes=minutes)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    plain = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b|,", "", text)
    for form in (date + time for date in _DATES for time in ("", " %H:%M", " %H:%M:%S")):
        with suppress(ValueError):
            return datetime.strptime(plain, form).replace(tzinfo=UTC)
    raise ValueError(f"{text[:30]!r} is not a date; write one such as 2030-06-01, or a span such as +3d")

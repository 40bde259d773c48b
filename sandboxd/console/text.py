"""Values as people read them. Times are UTC's, as in the records."""

from collections.abc import Iterator
from datetime import UTC, datetime

from markupsafe import Markup

from sandboxd.outputs.spelling import spelled_out

MAX_COLOURED_LINES = 20_000
_TONES = {"+": "good", "-": "bad", "@": "info"}


def visible(value: object) -> object:
    """Everything that a template prints passes here before it is escaped: no character hides or reorders others."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return "" if value is None else value
    return spelled_out(value)


def amount(value: float) -> str:
    """Three digits at least, and all of the whole ones."""
    places = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 0.1 else 4
    text = f"{value:,.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def short(value: float) -> str:
    """For an axis."""
    size, suffix = next((each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= each[0]), (1, ""))
    return f"{value / size:.3g}{suffix}"


def dollars(credits: float) -> str:
    return f"${credits / 100:,.2f}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{max(seconds, 0):.{int(seconds < 10)}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours / 24:.0f} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for size, unit, least in ((86400, "days", 2), (3600, "h", 1), (60, "min", 1)):
        if (number := int(abs(seconds) // size)) >= least:
            return f"{number} {unit} ago" if seconds > 0 else f"in {number} {unit}"
    return "just now" if seconds > 0 else "in under a minute"


def exact(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def sentence(message: str) -> str:
    """Refusals are written to follow `sandboxd:`."""
    return message[:1].upper() + message[1:] + "." * message[-1:].isalnum()


def diff_lines(diff: str) -> Iterator[tuple[str, str]]:
    """Each line with its tone. What follows MAX_COLOURED_LINES comes as one piece, so nothing is left out."""
    is_heading = False
    for number, line in enumerate(diff.removesuffix("\n").split("\n", MAX_COLOURED_LINES)):
        # Within a hunk, `+++` is an added line like any other.
        is_title = line.startswith(("diff ", "commit "))
        is_heading = is_title or (is_heading and not line.startswith("@@"))
        if number == MAX_COLOURED_LINES:
            yield "", line
        elif is_heading:
            yield "plain" if is_title else "dim", line
        else:
            yield _TONES.get(line[:1], ""), line

"""A page of events.jsonl by byte offset, so that its cost does not depend on the file's size. No line is parsed."""

from collections.abc import Callable

from sandboxd.records.history import EventPage

PAGE_BYTES = 256 << 10  # a longer line comes in pieces

Read = Callable[[int, int], bytes]  # from one offset up to another


def page_after(read: Read, size: int, start: int, limit: int) -> EventPage:
    start = min(start, size)
    data = read(start, min(size, start + PAGE_BYTES))
    *lines, rest = data.split(b"\n", limit)
    if lines:
        return _page(lines, start, start + len(data) - len(rest), size)
    if len(data) < PAGE_BYTES:  # half a line, which is being written
        return _page([], start, start, start)
    return _page([data], start, start + len(data), size)


def page_before(read: Read, size: int, end: int, limit: int) -> EventPage:
    end = min(end, size)
    data = read(first := max(0, end - PAGE_BYTES), end)
    if end == size and (whole := data.rfind(b"\n") + 1):
        data, end, size = data[:whole], first + whole, first + whole
    body = data.removesuffix(b"\n")
    lines = body.rsplit(b"\n", limit) if data else []
    if len(lines) > limit or (first and len(lines) > 1):
        first += len(lines.pop(0)) + 1
    return _page(lines, first, end, size)


def _page(lines: list[bytes], start: int, end: int, size: int) -> EventPage:
    return EventPage([line.decode(errors="replace") for line in lines], start, end, size, is_whole=True)

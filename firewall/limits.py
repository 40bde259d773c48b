"""Limits that plain HTTP and inspected TLS share."""

MAX_HEAD_BYTES = 65536
# An inspected request is held whole until it is judged.
MAX_BODY_BYTES = 256 << 20
MAX_HELD_BYTES = 512 << 20
IDLE_SECONDS = 120
RECORDED_PATH_LENGTH = 256


class Holding:
    """What all connections together hold of requests that are not yet answered."""

    def __init__(self) -> None:
        self._by_holder: dict[object, int] = {}
        self._total = 0

    def add(self, holder: object, size: int) -> None:
        """Raises ValueError beyond a limit."""
        self._by_holder[holder] = held = self._by_holder.get(holder, 0) + size
        self._total += size
        if held > MAX_BODY_BYTES + (MAX_BODY_BYTES >> 6):  # with room for TLS's and HTTP's own framing
            raise ValueError(f"a request to an inspected host may have at most {MAX_BODY_BYTES >> 20} MiB")
        if self._total > MAX_HELD_BYTES:
            raise ValueError(f"requests to inspected hosts may have at most {MAX_HELD_BYTES >> 20} MiB in all at once")

    def release(self, holder: object, size: int | None = None) -> None:
        held = self._by_holder.pop(holder, 0)
        if size is not None and size < held:
            self._by_holder[holder], held = held - size, size
        self._total -= held

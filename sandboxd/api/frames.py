"""The stream that an attached client reads. A frame is a kind byte, a 4-byte big-endian length, and the data."""

MEDIA_TYPE = "application/vnd.sandboxd.stream"
WITH_RECORD = f"{MEDIA_TYPE}; record=1"
TELLING_OF_EXIT = "; exit=1"  # after either
HEADER_BYTES = 5
MAX_RECORD_BYTES = 1 << 18

STARTED = 0  # the run, as JSON; always first
STDOUT = 1
STDERR = 2
TERMINAL = 3
ENDED = 4  # the run, as JSON; always last
RECORD = 5  # events.jsonl, just before the end, if it is asked for and is small
EXITED = 6  # empty, after the last output, if it is asked for; the changes are settled next
OUTPUT_KINDS = {"stdout": STDOUT, "stderr": STDERR, "terminal": TERMINAL}


def frame(kind: int, data: bytes) -> bytes:
    return bytes([kind]) + len(data).to_bytes(HEADER_BYTES - 1) + data

"""The stream that an attached client reads. A frame is a kind byte, a 4-byte big-endian length, and the data."""

MEDIA_TYPE = "application/vnd.sandboxd.stream"
HEADER_BYTES = 5

STARTED = 0  # the run, as JSON; always first
STDOUT = 1
STDERR = 2
TERMINAL = 3
ENDED = 4  # the run, as JSON; always last
OUTPUT_KINDS = {"stdout": STDOUT, "stderr": STDERR, "terminal": TERMINAL}


def frame(kind: int, data: bytes) -> bytes:
    return bytes([kind]) + len(data).to_bytes(HEADER_BYTES - 1) + data

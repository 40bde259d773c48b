"""All that a reply can tell, and so what it costs: which answer, whether it failed, and when it came. No I/O."""

import secrets

TIMING_BITS, STATUS_BITS = 4, 1
BUCKETS = [0.05 * 2**number for number in range(1 << TIMING_BITS)]  # in seconds from the question
JITTER_SECONDS = 0.01  # hides how late the timer woke

FAILURE = '{"status":"error"}'


def answer_bits(answers: int) -> int:
    return (answers - 1).bit_length()


def cost(answers: int) -> int:
    return answer_bits(answers) + TIMING_BITS + STATUS_BITS


def success(answer: str) -> str:
    return f'{{"status":"ok","result":{answer}}}'


def reply_time(worked: float) -> float | None:
    """Both in seconds from the question. None if no bucket is left."""
    bucket = next((each for each in BUCKETS if each >= worked), None)
    return bucket and bucket + secrets.SystemRandom().uniform(0, JITTER_SECONDS)

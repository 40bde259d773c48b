"""Reads one question and then its reply, so that root parses neither. It runs as nobody."""

import os
import select

from sandboxd.enclaves import levelling
from sandboxd.enclaves.price import cost
from sandboxd.enclaves.shapes import Shape, canonical, compact, read_json, read_shape
from sandboxd.errors import Refusal
from sandboxd.policy.enclave_model import Kind
from sandboxd.processes.channel import Channel, Message, Ready

MAX_ARGUMENTS_LENGTH = 1 << 19  # the longest script, with every character escaped
KEPT_ERROR_BYTES = 2000
TEXT_ARGUMENT: dict[Kind, str] = {"script": "script", "agent": "prompt"}


class Examine(Message, frozen=True):
    """Answered by Question."""

    kind: Kind
    arguments: str
    max_text_bytes: int


class Question(Message, frozen=True):
    repository: str
    schema: str
    text: str
    bits: int


class Hear(Message, frozen=True):
    """Next, with the enclave's standard output and error. Answered by Heard when both have closed."""

    max_bytes: int


class Heard(Message, frozen=True):
    answer: str | None  # canonical
    problem: str | None  # for the operator alone, as is the rest
    errors: str


class Level(Message, frozen=True):
    """Last, if bits were paid, once no process of the enclave is left. Answered by Ready."""


def serve(channel: Channel, job: Examine) -> None:
    try:
        question, shape = _examine(job)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the question is not valid: {str(error)[:500]}") from None
    counters = levelling.counters()
    channel.send(question)
    hear, (stdout, stderr) = channel.receive(Hear)
    reply, errors = _read(stdout, stderr, hear.max_bytes)
    try:
        if len(reply) > hear.max_bytes:
            raise ValueError(f"it has over {hear.max_bytes:,} bytes")
        channel.send(Heard(canonical(shape, reply), None, errors))
    except ValueError as error:
        channel.send(Heard(None, f"the reply does not fit the schema: {str(error)[:500]}", errors))
    channel.receive(Level)
    for counter in counters:
        counter.level()
    channel.send(Ready())


def _examine(job: Examine) -> tuple[Question, Shape]:
    given, key = read_json(job.arguments), TEXT_ARGUMENT[job.kind]
    if given.keys() != {"privateRepo", "schema", key}:
        raise ValueError(f"expected exactly privateRepo, schema and {key}")
    repository, schema, text = given["privateRepo"], given["schema"], given[key]
    if not isinstance(repository, str) or len(repository) > 140:
        raise ValueError("privateRepo is owner/name")
    if not isinstance(text, str) or not 0 < len(text.encode()) <= job.max_text_bytes or "\0" in text:
        raise ValueError(f"{key} is text of 1 to {job.max_text_bytes:,} bytes")
    shape = read_shape(schema := schema if isinstance(schema, str) else compact(schema))  # models often quote it
    return Question(repository, compact(read_json(schema)), text, cost(shape.count())), shape


def _read(stdout: int, stderr: int, most: int) -> tuple[bytes, str]:
    """The start of the first, and the end of the second."""
    reply, errors, streams = b"", b"", [stdout, stderr]
    while streams:
        for fd in select.select(streams, [], [])[0]:
            data = os.read(fd, 1 << 16)
            if fd == stdout:
                reply += data
            else:
                errors = (errors + data)[-KEPT_ERROR_BYTES:]
            if not data or (fd == stdout and len(reply) > most):
                streams.remove(fd)
                os.close(fd)
    return reply, errors.decode(errors="replace")

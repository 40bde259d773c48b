"""Reading the files that a call names."""

import json
import os

from sandboxd.errors import Refusal
from sandboxd.files import read_whole

MAX_FILE_BYTES = 4 << 20


def read_text(path: str) -> str:
    """`-` is stdin."""
    too_large = f"{_named(path)}: this file may have at most {MAX_FILE_BYTES >> 20} MiB"
    content = read_whole(os.dup(0) if path == "-" else path, MAX_FILE_BYTES, too_large, _named(path))
    try:
        return content.decode(json.detect_encoding(content))  # by its byte-order mark, and else as UTF-8
    except ValueError:
        raise Refusal(f"{_named(path)} is not text; save it as UTF-8") from None


def read_document(path: str) -> object:
    """JSON, or else YAML, whose parser is slow to load."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.lower().endswith(".json"):
            cause = f":{error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else ": too deep or long"
            raise Refusal(f"{path}{cause}; this is not valid JSON") from None
    from sandboxd.policy.file import parse_yaml

    return parse_yaml(_named(path), text.encode(errors="replace"))


def _named(path: str) -> str:
    return "stdin" if path == "-" else path

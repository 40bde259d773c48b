"""Results that the gateway writes itself."""

import os

import msgspec

from proxy.mcp.guard import Json
from proxy.mcp.hosting import Failure, Host
from proxy.mcp.policy import RESULTS_DIRECTORY

PREVIEW_LENGTH = 500
_MEDIA = ("image", "audio")  # a model takes these whole, and could not from a file


def text_result(text: str, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def text_of(result: Json) -> str:
    """A lone text as it is; anything else as JSON."""
    match result.get("content"):
        case [{"type": "text", "text": str(text)}]:
            return text
    return to_json(result)


async def put_in_file(result: Json, least_bytes: int, host: Host, promises_structure: bool) -> tuple[Json, str | None]:
    """What to send in a large result's place, and the file. The keys are those that gh-aw's prompts know."""
    content = result.get("content")
    blocks = content if isinstance(content, list) else []
    media = [block for block in blocks if isinstance(block, dict) and block.get("type") in _MEDIA]
    rest = result | {"content": [block for block in blocks if not any(block is each for each in media)]}
    if len(whole := msgspec.json.encode(rest)) < least_bytes:
        return result, None
    text = whole.decode() if "structuredContent" in rest else text_of(rest)
    name, fd = await host.new_result_file("json" if text.startswith(("{", "[")) else "txt")
    try:
        with os.fdopen(fd, "wb") as file:
            size = file.write(text.encode())
    except OSError as error:
        raise Failure(f"its large result could not be written: {error.strerror}") from None
    pointer = {
        "agentInstructions": "The call was made, but its result is too large to show. Read it from payloadPath.",
        "payloadPath": (path := f"{RESULTS_DIRECTORY}/{name}"),
        "payloadPreview": text[:PREVIEW_LENGTH],
        "originalSize": size,
    }
    # Clients throw away a success that lacks the structure which its tool declared.
    stand_in = text_result(to_json(pointer), promises_structure or result.get("isError") is True)
    stand_in["content"] += media
    return stand_in, path

"""An MCP server on stdio that does as it is told, badly too. It runs in a jail, on the standard library alone."""

import json
import os
import subprocess
import sys
import threading

_writing = threading.Lock()
_cancelled: dict[object, threading.Event] = {}


def send(message: dict) -> None:
    with _writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(words: str) -> dict:
    return {"content": [{"type": "text", "text": words}]}


def echo(request: dict, message: str = "") -> dict:
    return text(message)


def sh(request: dict, script: str) -> dict:
    done = subprocess.run(script, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    return text(done.stdout + done.stderr) | {"isError": done.returncode != 0}


def crash(request: dict) -> dict:
    print("dying with", os.environ.get("API_TOKEN"), file=sys.stderr, flush=True)
    os._exit(3)


def wait(request: dict, seconds: float) -> dict:
    if token := request["params"].get("_meta", {}).get("progressToken"):
        for step in (1, 2):
            note = {"progressToken": token, "progress": step, "total": 2, "message": os.environ.get("API_TOKEN", "")}
            send({"method": "notifications/progress", "params": note})
    _cancelled.setdefault(request["id"], threading.Event()).wait(seconds)
    return text("waited")


def cancellations(request: dict) -> dict:
    return text(str(sum(event.is_set() for event in _cancelled.values())))


def large(request: dict, size: int) -> dict:
    return text("x" * size)


def leak(request: dict, how: str) -> dict:
    secret = os.environ["API_TOKEN"]
    send({"method": "notifications/message", "params": {"level": "info", "data": secret}})
    if how == "error":
        raise ValueError(secret)
    return text(json.dumps({"nested": secret})) | {"structuredContent": {secret: [secret]}}


def torn(request: dict) -> dict:
    return text("half \ud83d")


TOOLS = {tool.__name__: tool for tool in (echo, sh, crash, wait, cancellations, large, leak, torn)}
_TYPES = {str: "string", int: "integer", float: "number"}


def listing(cursor: int) -> dict:
    """In pages of three."""
    tools = [
        {
            "name": name,
            "description": f"Does {name}.",
            "inputSchema": {
                "type": "object",
                "properties": {
                    key: {"type": _TYPES[kind]} for key, kind in tool.__annotations__.items() if kind in _TYPES
                },
            },
        }
        for name, tool in TOOLS.items()
    ]
    return {"tools": tools[cursor : cursor + 3]} | ({"nextCursor": str(cursor + 3)} if tools[cursor + 3 :] else {})


def answer(request: dict) -> dict:
    params = request.get("params", {})
    match request["method"]:
        case "initialize":
            about = {"capabilities": {"tools": {}, "resources": {}}, "serverInfo": {"name": "lab", "version": "1"}}
            return about | {"protocolVersion": params["protocolVersion"]}
        case "tools/list":
            return listing(int(params.get("cursor", 0)))
        case "tools/call":
            return TOOLS[params["name"]](request, **params.get("arguments", {}))
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": "a resource"}]}
    raise ValueError("no such method")


def reply(request: dict) -> dict:
    try:
        return {"jsonrpc": "2.0", "id": request["id"], "result": answer(request)}
    except (ValueError, KeyError, TypeError) as error:
        return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32602, "message": str(error)}}


if __name__ == "__main__":
    print("a banner, which is no message", flush=True)
    for message in map(json.loads, sys.stdin):
        if message.get("method") == "notifications/cancelled":
            _cancelled.setdefault(message["params"]["requestId"], threading.Event()).set()
        elif "id" in message:
            threading.Thread(target=lambda request=message: send(reply(request)), daemon=True).start()

"""Times calls to one tool, one after another: COUNT REST TOOL ARGUMENTS_FILE, then a URL or a server's command.

It does the least that a client can, so that nearly all of the time is the server's and the way to it.
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from urllib.parse import urlsplit

VERSION = "2025-11-25"
EXPECTED = {"enclave_run_script": '"status":"ok"', "create_issue": "success", "issue_read": "Finding"}  # or an echo
Exchange = Callable[[dict], dict | None]


def over_pipes(command: list[str]) -> Exchange:
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def exchange(message: dict) -> dict | None:
        server.stdin.write(json.dumps(message).encode() + b"\n")
        server.stdin.flush()
        while "id" in message:
            if (reply := json.loads(server.stdout.readline())).get("id") == message["id"]:
                return reply
        return None

    return exchange


def over_http(address: str) -> Exchange:
    url, session = urlsplit(address), []
    sock = socket.create_connection((url.hostname, url.port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    replies = sock.makefile("rb")
    head = f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n"
    head += "Accept: application/json, text/event-stream\r\n"

    def exchange(message: dict) -> dict | None:
        body = json.dumps(message).encode()
        sock.sendall(f"{head}{''.join(session)}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        lines = [line.decode().strip().partition(": ") for line in iter(replies.readline, b"\r\n")]
        headers = {name.lower(): value for name, _, value in lines}
        if "mcp-session-id" in headers:
            session[:] = [f"Mcp-Session-Id: {headers['mcp-session-id']}\r\n", f"Mcp-Protocol-Version: {VERSION}\r\n"]
        content = replies.read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers and (chunk := replies.read(int(replies.readline(), 16) + 2)[:-2]):
            content += chunk
        return json.loads(content.rpartition(b"data: ")[2]) if "id" in message else None

    return exchange


def main(count: str, rest: str, tool: str, arguments_file: str, *way: str) -> None:
    exchange = over_http(way[0]) if way[0].startswith("http") else over_pipes([*way])
    hello = {"protocolVersion": VERSION, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    exchange({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
    exchange({"jsonrpc": "2.0", "method": "notifications/initialized"})
    with open(arguments_file) as file:
        params, times = {"name": tool, "arguments": json.load(file)}, []
    expected = EXPECTED.get(tool) or params["arguments"]["message"]
    for number in range(1, int(count) + 1):
        time.sleep(float(rest))
        began = time.perf_counter()
        result = exchange({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params})["result"]
        times.append(time.perf_counter() - began)
        if result.get("isError") or expected not in result["content"][0]["text"]:
            sys.exit(f"a wrong answer: {result}")
    print(1000 * statistics.median(times))


if __name__ == "__main__":
    main(*sys.argv[1:])

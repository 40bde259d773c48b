"""A stand-in for gh-aw's MCP gateway: mcp_server.py's tools over HTTP, behind a key. It runs in a container."""

import json
import os
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mcp_server import reply


class Gateway(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._send(*((200, {"host": socket.gethostname()}) if self.path == "/health" else (405, None)))

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != os.environ["MCP_GATEWAY_API_KEY"]:
            return self._send(401, None)
        return self._send(*((200, reply(message)) if "id" in message else (202, None)))

    def _send(self, status: int, value: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode() if value else b"")))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("", 8080), Gateway)
    print("listening", flush=True)
    server.serve_forever()

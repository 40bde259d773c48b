"""Git's smart HTTP protocol, spoken by git's own server."""

import os
import subprocess
from pathlib import Path
from urllib.parse import unquote

from lab.internet import Reply, Request, Responder


def git_server(root: Path) -> Responder:
    """Serves every repository under `root` at its relative path. Anyone may fetch and push."""

    def respond(request: Request) -> Reply:
        path, _, query = request.target.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "lab",  # git takes a push only from a named user
            "REQUEST_METHOD": request.method,
            "PATH_INFO": unquote(path),
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "CONTENT_LENGTH": str(len(request.body)),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        backend = subprocess.run(
            ["git", "http-backend"], input=request.body, env=variables, capture_output=True, check=False
        )
        head, _, body = backend.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return Reply(body, int(headers.pop("Status", "200").split()[0]), headers)

    return respond

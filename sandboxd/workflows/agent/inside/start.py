"""The jail's command: it checks out a pull request, adds to the engine's settings, and becomes the engine."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# What steers a workflow or an engine.
_TRUSTED = re.compile(
    rb"(?is)(\.github|\.env|\.vscode/mcp\.json)(/.*)?"
    rb"|(.*/)?(\.(agents|claude|codex|copilot|gemini)(/.*)?|(agents|claude|gemini)(\.\w+)?\.md|\.(mcp|lsp)\.json)"
)


def check_out(directory: str, branch: str, head: str, base: str) -> None:
    """Trusted files that differ lie outside a sparse checkout, so git neither replaces nor commits the base's."""

    def git(*arguments: str, given: bytes = b"", **variables: str) -> bytes:
        options: dict[str, Any] = {"input": given, "env": {**os.environ, **variables}, "capture_output": True}
        return bytes(subprocess.run(["git", *arguments], cwd=directory, check=True, **options).stdout)

    def append(name: str, lines: list[bytes]) -> None:
        (path := Path(directory, os.fsdecode(git("rev-parse", "--git-path", name).strip()))).parent.mkdir(exist_ok=True)
        with open(path, "ab") as file:
            file.write(b"\n".join([b"", *lines, b""]))

    def differing(*options: str) -> list[bytes]:
        paths = git("diff-tree", "-r", "-z", "--name-only", "--no-renames", *options, base, head).split(b"\0")
        return [path for path in paths if _TRUSTED.fullmatch(path)]

    if patterns := [b"/" + re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", path) for path in differing()]:
        patterns = [re.sub(rb"[\r\n]", b"?", pattern) for pattern in patterns]
        was_sparse = git("config", "--bool", "--default=false", "core.sparseCheckout").strip() == b"true"
        append("info/sparse-checkout", [b"/*"] * (not was_sparse) + [b"!" + pattern for pattern in patterns])
        append("info/exclude", patterns)
        git("config", "core.sparseCheckout", "true")
        git("config", "core.sparseCheckoutCone", "false")
        git("config", "sparse.expectFilesOutsideOfPatterns", "true")
    # No hook runs, since core.hooksPath may lead into the pull request's files.
    switch = ("-c", "core.hooksPath=/dev/null", "checkout", "-q", "-B", branch, head)
    try:
        git(*switch, GIT_LFS_SKIP_SMUDGE="1")
    except subprocess.CalledProcessError:
        print("sandboxd: earlier steps changed files that the pull request changes; it wins", file=sys.stderr)
        git(*switch, "--force", GIT_LFS_SKIP_SMUDGE="1")
    if kept := differing("--diff-filter=a"):
        with tempfile.TemporaryDirectory() as scratch:
            dense, index = ("-c", "core.sparseCheckout=false"), f"{scratch}/index"
            git(*dense, "read-tree", base, GIT_INDEX_FILE=index)
            git(*dense, "checkout-index", "-fz", "--stdin", given=b"\0".join(kept), GIT_INDEX_FILE=index)


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new


def main() -> int:
    plan = json.loads(Path(__file__).with_name("plan.json").read_bytes())
    try:
        if plan["pull"]:
            check_out(**plan["pull"])
    except subprocess.CalledProcessError as error:
        print(f"sandboxd: cannot check out the pull request: {error.stderr.decode(errors='replace')}", file=sys.stderr)
        return 125
    # For web_fetch.py, since engines withhold these from an MCP server.
    way_out = {name: value for name, value in os.environ.items() if re.fullmatch(r"SSL_CERT_\w+|(?i:\w+_proxy)", name)}
    for name, settings in {".config/web-fetch.json": way_out, **plan["settings"]}.items():
        (path := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(merged(json.loads(path.read_bytes()) if path.exists() else {}, settings)))
    try:
        os.execvp(plan["command"][0], plan["command"])
    except OSError as error:
        print(f"sandboxd: cannot start {plan['command'][0]} in the jail: {error.strerror}", file=sys.stderr)
        return 127


if __name__ == "__main__":
    sys.exit(main())

"""`python -m lab -m lab.screenshots [DIRECTORY]` redraws docs/console.png, or puts every page in a directory."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lab.console import Console, chromium, serving
from lab.console_data import WORKFLOWS, ask, furnished
from lab.daemon import Daemon
from lab.places import CHECKOUT, SANDBOXD, scratch

LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 390)}


def main() -> None:
    (workspace := scratch() / "shop").mkdir()
    with ExitStack() as undo:
        daemon = undo.enter_context(furnished(scratch() / "daemon"))
        environment = os.environ | {"SANDBOXD_SOCKET": str(daemon.socket)}
        _work(undo, workspace, environment)
        console = undo.enter_context(serving(environment, "--repository", str(workspace)))
        browser = undo.enter_context(chromium())
        if len(sys.argv) > 1:
            _every_page(browser, console, daemon, Path(sys.argv[1]))
            return
        page = browser.new_page(viewport={"width": 1280, "height": 740})
        page.goto(f"{console.url}&days=30")
        page.screenshot(path=CHECKOUT / "docs/console.png")


def _work(undo: ExitStack, workspace: Path, environment: dict[str, str]) -> None:
    """Real runs: one leaves changes waiting, and two keep going."""
    place = {"cwd": workspace, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    subprocess.run(["git", "init"], check=True, **place)
    subprocess.run([SANDBOXD, "workflow", "new", "update-docs"], env=environment, check=True, **place)
    staging = [SANDBOXD, "run", "--stage", "--", "sh", "-c", "date > NOTES"]
    subprocess.run(staging, env=environment, check=True, **place)
    (agent := workspace / "agent").write_text("#!/bin/sh\necho started; sleep 600\n")
    agent.chmod(0o755)
    for name in ("fix-flaky-tests", "update-docs"):
        names = {"GITHUB_REPOSITORY": WORKFLOWS[name][0], "GITHUB_WORKFLOW": name}
        command = [SANDBOXD, "run", "--", "./agent", "prompt.md"]
        client = undo.enter_context(subprocess.Popen(command, env=environment | names, **place))
        undo.callback(client.kill)
        client.stdout.readline()


def _every_page(browser: Any, console: Console, daemon: Daemon, directory: Path) -> None:
    def first(show: str) -> str:
        return ask(daemon, "GET", f"history/runs?show={show}")["runs"][0]["id"]

    console.post("/start", {"workflow": "update-docs", "task": "Check the section on refunds."})
    paths = {name: f"/{name}" for name in "runs approvals denied spend enclaves outcomes lessons start".split()}
    paths |= {"overview": "/?days=30", "launch": "/start/1", "missing": "/nowhere", "run": f"/runs/{first('alerts')}"}
    paths["changes"] = f"/runs/{first('waiting')}/changes"
    paths["approval"] = "/approvals/" + ask(daemon, "GET", "approvals")[0]["id"]
    for look, (scheme, width) in LOOKS.items():
        page = browser.new_page(viewport={"width": width, "height": 700}, color_scheme=scheme)
        page.goto(console.url)
        for name, path in paths.items():
            page.goto(console.base + path)
            page.screenshot(path=directory / f"{name}-{look}.png", full_page=True)
        page.close()


if __name__ == "__main__":
    main()

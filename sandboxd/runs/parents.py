"""The processes that a daemon starts by exec. This imports little, so they load while the daemon does."""

import os
import socket
import subprocess
from collections.abc import Iterable

from sandboxd.processes.children import WarmParent, python_command, start_clean
from sandboxd.runs.state import claim_daemon_directory


def errand_parent() -> WarmParent:
    return WarmParent("helper", python_command("sandboxd.workers.errands"))


class Parents:
    def __init__(self, state: str) -> None:
        self.state = state
        self.directory, lock = claim_daemon_directory(state)
        # The builder shares the lock, so no other daemon tidies up before its jails are dead.
        tidy_up = python_command("sandboxd.runs.recovery", self.directory)
        self.builder = WarmParent("jail's init", python_command("sandboxd.jail.builder", *tidy_up), [lock])
        trust = (os.environ.get(name, "") for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        trust_paths = [path and os.path.abspath(path) for path in trust]
        self.firewalls = {
            kind: WarmParent("firewall", python_command("sandboxd.workers.firewall", kind, *trust_paths))
            for kind in ("plain", "tls-proxy", "inspecting")
        }
        self.llm = WarmParent("LLM proxy", python_command("sandboxd.workers.llm", *trust_paths))
        self.gateways = {
            kind: WarmParent("MCP gateway", python_command("sandboxd.workers.mcp", kind, *trust_paths))
            for kind in ("plain", "outputs")
        }
        self.auditor = WarmParent("auditor", python_command("sandboxd.workers.auditor"))
        self.errands = errand_parent()
        self.all = [
            self.builder,
            *self.firewalls.values(),
            self.llm,
            *self.gateways.values(),
            self.auditor,
            self.errands,
        ]
        self._compiler: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def warm(self, needs: Iterable[str]) -> None:
        if "tools" in needs or "outputs" in needs:
            self.gateways["outputs" if "outputs" in needs else "plain"].start()
        if "llm" in needs:
            self.llm.start()
        if "jail" in needs:
            self._compiler = self.take_compiler()
            self.auditor.start()
            for parent in (
                self.builder,
                self.firewalls["inspecting" if "inspection" in needs else "plain"],
                self.errands,
            ):
                parent.start()

    def take_compiler(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """A process that will send a Blueprint on the socket and exit."""
        started, self._compiler = self._compiler, None
        if started:
            return started
        ours, theirs = socket.socketpair()
        with theirs:
            return start_clean(python_command("sandboxd.jail.blueprint"), theirs), ours

    def stop(self) -> None:
        if self._compiler:
            self._compiler[0].kill()
            self._compiler[0].wait()
        for parent in self.all:
            parent.stop()

"""The workflows of one checkout, and those runs of them that the console has started."""

import os
import select
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from sandboxd.console.menu import MAX_TASK_LENGTH, Catalogue, Launch, Offered, Start
from sandboxd.errors import Refusal, explain, own_path
from sandboxd.workflows import reading
from sandboxd.workflows.agent.settings import EngineId
from sandboxd.workflows.local import EXIT_INTERRUPTED
from sandboxd.workflows.model import Workflow

MAX_RUNNING = 4
MAX_KEPT = 50
MAX_WORKFLOWS = 1000
MAX_OUTPUT_BYTES = 256 << 10  # the last so many
CLOSING_SECONDS = 30
_ENGINES = [*get_args(EngineId)]


@dataclass
class _Child:
    launch: Launch
    process: subprocess.Popen[bytes]
    output: bytes = b""
    is_cancelled: bool = False

    def follow(self) -> None:
        """Until the process ends, not the pipe, which something that a step left running may hold."""
        pipe = self.process.stdout
        assert pipe
        with self.process:
            while self.process.poll() is None:
                if select.select([pipe], [], [], 0.2)[0] and not self._take(pipe.fileno()):
                    break
            if select.select([pipe], [], [], 0)[0]:
                self._take(pipe.fileno())
        status = self.process.returncode
        was_cancelled = self.is_cancelled or status == EXIT_INTERRUPTED
        self.launch.state = "succeeded" if status == 0 else "cancelled" if was_cancelled else "failed"

    def _take(self, pipe: int) -> bool:
        data = os.read(pipe, 1 << 20)  # all that a pipe holds
        self.output = (self.output + data)[-MAX_OUTPUT_BYTES:]
        return bool(data)


class Launches:
    def __init__(self, repository: str) -> None:
        self._root = reading.root_of(Path(repository).resolve() / "any.md")
        self._children: dict[int, _Child] = {}
        self._lock = threading.Lock()

    def catalogue(self) -> Catalogue:
        offered = filter(None, (_offer(path, _stamp(path)) for path in self._files().values()))
        can_write = any(os.environ.get(name, "").strip() for name in ("GITHUB_TOKEN", "GH_TOKEN"))
        return Catalogue(str(self._root), [*offered], _ENGINES, can_write)

    def start(self, order: Start) -> int:
        if not (path := self._files().get(order.workflow)):
            raise Refusal(f"{self._root} has no such workflow; choose one from the list")
        if order.engine not in ("", *_ENGINES):
            raise Refusal(f"an engine is one of {', '.join(_ENGINES)}")
        if "\0" in order.task or len(order.task) > MAX_TASK_LENGTH:
            raise Refusal(f"a task has at most {MAX_TASK_LENGTH:,} characters, and no NUL; shorten it")
        # One argument each, so that a task which starts with a dash is no flag.
        flags = [f"--{name}={value}" for name, value in (("task", order.task), ("engine", order.engine)) if value]
        command = [own_path(), "workflow", "run", *flags, *["--apply"] * order.apply, str(path)]
        with self._lock:
            ended = [number for number, child in self._children.items() if child.launch.state != "running"]
            if len(self._children) - len(ended) >= MAX_RUNNING:
                raise Refusal(f"{MAX_RUNNING} workflows are running already; wait for one, or cancel it")
            # With no terminal, whatever needs a person's approval comes to the console.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            number = max(self._children, default=0) + 1
            child = self._children[number] = _Child(Launch(number, order, datetime.now(UTC)), process)
            if len(self._children) > MAX_KEPT:
                del self._children[ended[0]]
        threading.Thread(target=child.follow, daemon=True).start()
        return number

    def listing(self, with_output_of: int | None) -> list[Launch]:
        with self._lock:
            return [
                replace(child.launch, output=child.output.decode(errors="replace") if number == with_output_of else "")
                for number, child in reversed(self._children.items())
            ]

    def cancel(self, number: int) -> None:
        if child := self._children.get(number):
            child.is_cancelled = True
            child.process.terminate()

    def close(self) -> None:
        with self._lock:
            for number in self._children:
                self.cancel(number)
            for child in self._children.values():
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(CLOSING_SECONDS)
                child.process.kill()

    def _files(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted(self._root.glob(".github/workflows/*.md"))[:MAX_WORKFLOWS]}


def _stamp(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def _offer(path: Path, stamp: int) -> Offered | None:
    """A failure is not remembered, since its cure may lie in another file."""
    try:
        return _read(path, stamp)
    except (Refusal, OSError) as error:
        return Offered(path.stem, problem=explain(error))


@lru_cache(MAX_WORKFLOWS)
def _read(path: Path, stamp: int) -> Offered | None:
    workflow = reading.read(str(path), may_fetch=False)
    return Offered(path.stem, workflow.description, workflow.engine.id) if isinstance(workflow, Workflow) else None

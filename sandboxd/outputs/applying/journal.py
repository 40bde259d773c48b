"""Each state that an item reaches, with its reason: one JSON line, on disk before the next request."""

import json
import os
from contextlib import ExitStack, suppress

from sandboxd.errors import Refusal, explain
from sandboxd.outputs import marks
from sandboxd.outputs.applying.trail import Post
from sandboxd.outputs.proposals import Outcome


class Journal:
    def __init__(self, path: str | None, run: str, stack: ExitStack) -> None:
        self.applied: dict[int, str] = {}  # by earlier attempts, with the reason
        self.posts: dict[int, Post] = {}
        self._run, self._file = run, None
        if path is None:
            return
        try:
            self._file = stack.enter_context(open(path, "a+b", buffering=0))  # noqa: SIM115
            self._file.seek(0)
            content = self._file.read(os.fstat(self._file.fileno()).st_size)
            if content[-1:] not in b"\n":  # a crash cut the last line short
                self._file.write(b"\n")
        except OSError as error:
            raise Refusal(f"cannot open the journal: {explain(error)}") from None
        for line in content.splitlines():
            with suppress(ValueError, LookupError, TypeError):
                if (entry := json.loads(line))["run"] == run and entry["state"] == "applied":
                    self.applied[entry["item"]] = str(entry["reason"])
                    self.posts[entry["item"]] = Post(**entry["post"])

    def record(self, *outcomes: Outcome, post: Post | None = None) -> None:
        if self._file:
            start = {"time": marks.time_in(0), "run": self._run}
            end = {"post": post._asdict()} if post else {}
            entries = (
                start | {"item": e.number, "type": e.type, "state": e.state, "reason": e.reason} | end for e in outcomes
            )
            try:
                self._file.write("".join(f"{json.dumps(entry)}\n" for entry in entries).encode())
                os.fsync(self._file.fileno())
            except OSError as error:
                raise Refusal(f"cannot write the journal: {explain(error)}") from None

"""A throwaway repository that borrows a checkout's objects, and none of its hooks, configuration or refs."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.outputs.code.checkout import directories
from sandboxd.outputs.code.objects import Object, check_size, id_of
from sandboxd.outputs.item import Rejected

MAX_SECONDS = 60
# A binary patch can inflate a thousandfold. The limits are 1 GiB of memory and 128 MiB a file.
_BOUNDED = ["/bin/sh", "-c", 'ulimit -c 0; ulimit -d 1048576; ulimit -f 262144; exec "$@"', "sh"]


class GitFailed(Rejected):
    """It has none of git's words, which may quote the patch."""


class Scratch:
    def __init__(self, directory: Path) -> None:
        if not (git := shutil.which("git")):
            raise Refusal("git is needed to read a bundle_path or a patch_path; install it")
        self.directory, self._command = directory, [*_BOUNDED, os.path.abspath(git)]
        self._environment = {"GIT_DIR": str(directory), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        self._deadline = time.monotonic() + MAX_SECONDS
        self.git("init", "--bare", "--template=")
        self.reader: subprocess.Popen[bytes]

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*self._command, *arguments],
            cwd=self.directory,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def git(self, *arguments: str, given: bytes = b"") -> bytes:
        with self.start(*arguments) as process:
            try:
                printed, _ = process.communicate(given, timeout=self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
                raise Rejected(f"the patch takes over {MAX_SECONDS} seconds to read; propose less") from None
        if process.returncode:
            raise GitFailed(f"git {arguments[0]} cannot read the patch; make it with git format-patch or git diff")
        return printed

    def lookup(self, name: bytes) -> Object | None:
        assert self.reader.stdin and self.reader.stdout
        try:
            os.write(self.reader.stdin.fileno(), name + b"\n")
        except BrokenPipeError:  # it met a damaged object
            return None
        if len(words := self.reader.stdout.readline().split()) != 3:
            return None
        found = words[1], self.reader.stdout.read(check_size(int(words[2])) + 1)[:-1]
        return found if id_of(*found) == name else None


@contextmanager
def borrowing(checkout: str) -> Iterator[Scratch]:
    """If `checkout` is none, the repository is empty."""
    with tempfile.TemporaryDirectory(prefix="sandboxd-") as directory:
        scratch = Scratch(Path(directory))
        objects = os.path.abspath(os.path.join(directories(checkout)[1], "objects"))
        if os.path.isdir(objects):
            Path(directory, "objects/info/alternates").write_bytes(os.fsencode(objects))
        with scratch.start("cat-file", "--batch") as scratch.reader:
            yield scratch

"""Reads a memory's branch, through a throwaway repository with no checkout."""

import io
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from sandboxd.errors import Refusal
from sandboxd.outputs.code.git_access import git_environment
from sandboxd.outputs.item import Rejected
from sandboxd.policy.github import addresses
from sandboxd.workflows.memory.files import Files, check_size, path_problem
from sandboxd.workflows.memory.settings import Memory

MAX_SECONDS = 120  # of each call of git
HISTORY = 200  # commits, within which a run's own start must lie
_NO_SUCH_REF = 2


class Unreachable(Rejected):
    pass


def repository_of(memory: Memory, environment: Mapping[str, str]) -> str:
    if not (name := memory.repository or environment.get("GITHUB_REPOSITORY")):
        raise Unreachable("no repository is named; set GITHUB_REPOSITORY")
    return name


class Branch:
    """Its methods raise Rejected."""

    def __init__(self, memory: Memory, environment: Mapping[str, str], directory: str) -> None:
        self._ref, self._directory = f"refs/heads/{memory.branch}", directory
        self._url = f"{addresses(environment)[0]}/{repository_of(memory, environment)}.git"
        self._environment = git_environment(environment, self._url) | {"GIT_DIR": directory}
        self._git("init", "--bare", "--template=")

    def fetch(self, depth: int = HISTORY) -> list[str]:
        """Its commits, the newest first. It has none if it does not exist."""
        if not self._git("ls-remote", "--exit-code", self._url, self._ref, also=_NO_SUCH_REF):
            return []
        self._git("fetch", "--quiet", "--no-tags", f"--depth={depth}", self._url, f"+{self._ref}:refs/memory")
        return self._git("rev-list", "--topo-order", "refs/memory").decode().split()

    def has_message(self, text: str) -> bool:
        return bool(self._git("rev-list", "--max-count=1", "--fixed-strings", f"--grep={text}", "refs/memory"))

    def files(self, commit: str | None) -> Files:
        """The regular ones, at paths that a memory may have."""
        blobs, size = {}, 0
        for line in self._git("ls-tree", "-rzl", commit).split(b"\0")[:-1] if commit else ():
            about, _, name = line.partition(b"\t")
            mode, _, blob, length = about.split()
            if mode.startswith(b"100") and not path_problem(path := name.decode(errors="surrogateescape")):
                blobs[path] = blob
                check_size(len(blobs), size := size + int(length))
        return dict(zip(blobs, self._contents(blobs.values()), strict=True))

    def _contents(self, blobs: Iterable[bytes]) -> Iterator[bytes]:
        stream = io.BytesIO(self._git("cat-file", "--batch", given=b"".join(each + b"\n" for each in blobs)))
        while head := stream.readline():
            yield stream.read(int(head.split()[2]) + 1)[:-1]

    def _git(self, *arguments: str, given: bytes = b"", also: int = 0) -> bytes:
        try:
            done = subprocess.run(
                ["git", *arguments],
                input=given,
                capture_output=True,
                cwd=self._directory,
                env=self._environment,
                timeout=MAX_SECONDS,
                check=False,
            )
        except FileNotFoundError:
            raise Refusal("repo-memory needs git; install it") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"git took over {MAX_SECONDS} seconds to read {self._url}; run this again") from None
        if done.returncode not in (0, also):
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise Unreachable(f"git cannot read {self._url} ({said}); the job's token needs `contents: read` on it")
        return done.stdout


@contextmanager
def opened(memory: Memory, environment: Mapping[str, str]) -> Iterator[Branch]:
    with tempfile.TemporaryDirectory(prefix="sandboxd-memory-", dir=environment.get("RUNNER_TEMP")) as directory:
        yield Branch(memory, environment, directory)

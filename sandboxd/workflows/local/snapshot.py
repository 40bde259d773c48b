"""The author's working tree as a commit, in a repository of our own. Theirs is only read."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.workspace.git_variables import as_variables, token_header

_QUIET = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "gc.auto=0",
    "maintenance.auto=0",
]
_IDENTITY = {
    f"GIT_{who}_{part}": value
    for who in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "sandboxd"), ("EMAIL", "sandboxd@localhost"))
}


def git(directory: Path, *arguments: str | Path, check: bool = True, variables: Mapping[str, str] = {}) -> str:
    """Without `check`, a failure gives no text."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in elsewhere}
    command = ["git", "-C", directory, *(word for each in _QUIET for word in ("-c", each)), *arguments]
    try:
        done = subprocess.run(
            command,
            env=environment | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise Refusal("git is not on PATH; install it") from None
    if done.returncode and check:
        raise Refusal(f"git {arguments[0]} failed: {' '.join(os.fsdecode(done.stderr).split())[:500]}")
    return "" if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def authorising(server: str, token: str) -> dict[str, str]:
    """Variables for git, since anyone can read a command line."""
    return as_variables({f"http.{server}/.extraheader": token_header(token)}) if token else {}


class Snapshot:
    """Holds each file that git tracks or would add. An ignored one, such as .env, stays behind."""

    def __init__(self, root: Path, workflow_path: str, directory: Path) -> None:
        self.root, self.path = root, directory
        asked = "--path-format=absolute --git-common-dir --git-path index --show-toplevel".split()
        try:
            common, index, top = map(Path, git(root, "rev-parse", *asked).split("\n"))
        except Refusal as error:
            raise Refusal(f"{root} is not a git checkout ({error}); put the workflow in one") from None
        self.head = git(root, "rev-parse", "--verify", "-q", "HEAD", check=False)
        self.branch = git(root, "symbolic-ref", "--short", "-q", "HEAD", check=False)
        git(directory.parent, "init", "-q", "--bare", "--template=", directory)
        (directory / "objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
        for source in (index, common / "shallow"):
            if source.is_file():
                shutil.copy2(source, directory)  # with its time, by which git knows which entries to trust
        ours = {"GIT_INDEX_FILE": f"{directory}/index", "GIT_OBJECT_DIRECTORY": f"{directory}/objects", **_IDENTITY}
        git(root, "add", "--all", ".", variables=ours)
        git(root, "--literal-pathspecs", "add", "--force", "--", workflow_path, variables=ours)
        below = [] if root.samefile(top) else [f"--prefix={root.resolve().relative_to(top)}/"]
        tree = git(top, "write-tree", *below, variables=ours)
        self.commit = self.head
        if not self.head or tree != git(root, "rev-parse", "HEAD^{tree}"):
            parent = ["-p", self.head] if self.head else []
            self.commit = git(root, "commit-tree", "--no-gpg-sign", *parent, "-mUncommitted", tree, variables=ours)
        refs = git(root, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags", "refs/remotes")
        (directory / "packed-refs").write_bytes(os.fsencode(f"{refs}\n" if refs else ""))

    def originals(self) -> list[str]:
        """Where the author's own files lie: the checkout, its history, and its other worktrees."""
        asked = ("--show-toplevel", "--git-common-dir", "--show-superproject-working-tree")
        places = [git(self.root, "rev-parse", "--path-format=absolute", each) for each in asked]
        lines = git(self.root, "worktree", "list", "--porcelain").split("\n")
        places += (line.removeprefix("worktree ") for line in lines if line.startswith("worktree "))
        return [*dict.fromkeys(map(os.path.realpath, filter(None, places)))]

    def origin(self) -> tuple[str, str] | None:
        """Its host, and OWNER/NAME."""
        url = git(self.root, "config", "remote.origin.url", check=False)
        found = re.fullmatch(r"(?:\w+://)?(?:[^/]*@)?([\w.-]+)(?::[0-9]+)?[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?", url)
        return (found[1], found[2]) if found and not url.startswith(".") else None

    def default_branch(self) -> str:
        named = git(self.root, "symbolic-ref", "-q", "refs/remotes/origin/HEAD", check=False)
        return named.removeprefix("refs/remotes/origin/") or self.branch or "main"

    def find(self, ref: str) -> str:
        """The commit that the author's repository has for it, if any."""
        names = (ref, f"origin/{ref.removeprefix('refs/heads/')}")
        found = (git(self.path, "rev-parse", "-q", "--verify", f"{name}^{{commit}}", check=False) for name in names)
        return "" if ref.startswith("-") else next(filter(None, found), "")

"""A proposal's tree, as two files for a jail to unpack. No git runs here on what the agent wrote."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.code.checkout import COMMIT_ID
from sandboxd.outputs.code.git_access import git_environment

MAX_SECONDS = 600  # of each call of git

# With the two files' directory and the base. index-pack hashes every object, so none can pass for another.
UNPACK = r"""
unpack() {
    mkdir "$HOME/proposal" && cd "$HOME/proposal" && git init -q -b proposal && echo "$2" >.git/shallow &&
    git index-pack --stdin <"$1/base.pack" >/dev/null && git tag base "$2" &&
    git fast-import --quiet <"$1/commits" && git reset -q --hard
}
"""


def pack(changes: Changes, into: Path, objects: str, url: str | None, environment: Mapping[str, str]) -> None:
    """The base comes from the directory `objects`, or else from `url`. Raises Refusal."""
    if not re.fullmatch(COMMIT_ID, base := changes.base):
        raise Refusal("the proposal names no base commit; run this at the top of a checkout")
    variables = git_environment(environment, url or "")
    with tempfile.TemporaryDirectory(dir=into.parent) as repository:

        def git(*arguments: str, given: str = "") -> bool:
            with open(into / "base.pack", "wb") as output:
                return not subprocess.run(
                    ["git", f"--git-dir={repository}", *arguments],
                    input=given.encode(),
                    env=variables | {"GIT_TERMINAL_PROMPT": "0"},
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    timeout=MAX_SECONDS,
                    check=False,
                ).returncode

        def packed() -> bool:
            return git("pack-objects", "-q", "--revs", "--stdout", given=f"--shallow {base}\n{base}\n")

        git("init", "-q", "--bare", "--template=")
        (borrowed := Path(repository, "objects/info/alternates")).write_bytes(os.fsencode(os.path.abspath(objects)))
        if not packed():
            borrowed.unlink()
            if not (url and git("fetch", "-q", "--no-tags", "--depth=1", "--", url, base) and packed()):
                fix = "run this at the top of a checkout that has it, or set GITHUB_REPOSITORY and GITHUB_TOKEN"
                raise Refusal(f"its base, {base[:12]}, is not here and cannot be fetched; {fix}")
    with open(into / "commits", "wb") as stream:
        stream.writelines(_for_fast_import(changes))


def _for_fast_import(changes: Changes) -> Iterator[bytes]:
    def data(content: bytes) -> bytes:
        return b"data %d\n%b\n" % (len(content), content)

    for number, commit in enumerate(changes.commits):
        yield b"commit refs/heads/proposal\ncommitter sandboxd <sandboxd@localhost> 0 +0000\n"
        yield data(commit.message.encode()) + f"from {changes.base}\n".encode() * (number == 0)
        # Deletions first, since a file may give way to a directory of its name.
        for file in sorted(commit.files, key=lambda each: each.new is not None):
            path = b'"%b"' % re.sub(rb'["\\]', rb"\\\g<0>", file.path.encode())  # it has no control character
            yield (
                b"D %b\n" % path if file.new is None else b"M %o inline %b\n%b" % (file.new_mode, path, data(file.new))
            )

"""What takes the place of the actions that workflows use most. Nothing is downloaded or installed."""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.workflows import lock
from sandboxd.workflows.contexts import field
from sandboxd.workflows.local.setting import Setting
from sandboxd.workflows.local.snapshot import authorising, git
from sandboxd.workflows.local.stores import Cache, copy

_PULL_DEPTH = 50
_SETS_UP = re.compile(r"[\w-]+/setup(-[\w-]+)?")


@dataclass(frozen=True)
class Call:
    action: str
    inputs: dict[str, str]
    setting: Setting
    workspace: Path
    temporary: Path
    afterwards: list[Callable[[], object]]  # for when the job has succeeded

    def path(self, written: str) -> Path:
        return Path(os.path.normpath(self.workspace / os.path.expanduser(written)))

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self.inputs.get(name, "").splitlines() if line.strip()]

    def is_on(self, name: str) -> bool:
        return self.inputs.get(name, "").lower() not in ("", "false")


StandIn = Callable[[Call], dict[str, str]]  # gives the step's outputs


def action_of(uses: str) -> str:
    return uses.partition("@")[0].lower()


def stand_in_for(uses: str) -> StandIn:
    action = action_of(uses)
    if found := _STAND_INS.get(action) or (_set_up if _SETS_UP.fullmatch(action) else None):
        return found
    raise Refusal(
        f"only a runner of Actions can run {action}; to try the rest here, "
        "give that step `if: ${{ !env.SANDBOXD_LOCAL }}`, or write it with `run`"
    )


def _set_up(call: Call) -> dict[str, str]:
    say(f"{call.action} is not run here: this machine's own tools are used, whatever their version")
    return {}


def _checkout(call: Call) -> dict[str, str]:
    setting, target = call.setting, call.path(call.inputs.get("path", ""))
    if not target.is_relative_to(call.workspace):
        raise Refusal(f"a checkout's path must be in the workspace, and {target} is not")
    snapshot, job, ref = setting.snapshot, setting.variables, call.inputs.get("ref", "")
    repository = call.inputs.get("repository") or job["GITHUB_REPOSITORY"]
    is_source, is_own = target == call.workspace / lock.SOURCE, repository.lower() == job["GITHUB_REPOSITORY"].lower()
    here = ("", setting.commit, job["GITHUB_REF"], job["GITHUB_REF_NAME"])
    is_here = is_own and ref in (*here, field(setting.event, "pull_request", "base", "sha"))
    commit = setting.source if is_source else setting.commit if is_here else snapshot.find(ref) if is_own else ""

    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True, exist_ok=True)
    git(target, "init", "-q", "--template=")
    git(target, "remote", "add", "origin", f"{job['GITHUB_SERVER_URL']}/{repository}")
    depth = call.inputs.get("fetch-depth") or "1"
    fetch = ["fetch", "-q", "--no-tags", "--update-shallow", *([] if depth == "0" else [f"--depth={depth}"])]
    tags = ["+refs/tags/*:refs/tags/*"] if depth == "0" or call.is_on("fetch-tags") else []
    if is_source:  # no jail reads it, so it may borrow its objects
        (target / ".git/objects/info/alternates").write_bytes(bytes(snapshot.path / "objects") + b"\n")
    elif commit:
        branches = ["+refs/remotes/origin/*:refs/remotes/origin/*"] if depth == "0" else []
        git(target, *fetch, snapshot.path, commit, *branches, *tags)
        # With both ends here, a pull request need not be on GitHub yet.
        ends = [snapshot.find(str(field(setting.event, "pull_request", end, "sha"))) for end in ("base", "head")]
        if is_here and all(ends):
            git(target, *fetch, *([] if depth == "0" else [f"--depth={_PULL_DEPTH}"]), snapshot.path, *ends)
    else:
        branches = ["+refs/heads/*:refs/remotes/origin/*"] if depth == "0" else []
        token = authorising(job["GITHUB_SERVER_URL"], call.inputs.get("token") or setting.token)
        git(target, *fetch, "--", "origin", ref or "HEAD", *branches, *tags, variables=token)
        commit = git(target, "rev-parse", "FETCH_HEAD^{commit}")
    if patterns := call.lines("sparse-checkout"):
        mode = "--no-cone" if call.inputs.get("sparse-checkout-cone-mode") == "false" else "--cone"
        git(target, "sparse-checkout", "set", mode, "--", *patterns)
    if is_here and not is_source:
        git(target, "update-ref", f"refs/remotes/origin/{job['GITHUB_REF_NAME']}", commit)
    git(target, "checkout", "-q", *(["-B", job["GITHUB_REF_NAME"]] if is_here else ["--detach"]), commit)
    for name in filter(call.is_on, ("submodules", "lfs")):
        say(f"a checkout here does not fetch {name}")
    return {"commit": commit, "ref": ref or job["GITHUB_REF"]}


def matching(workspace: Path, patterns: list[str], has_hidden: bool = True) -> list[Path]:
    """Files. A directory stands for all below it, and a pattern that starts with ! takes some away."""
    found: set[Path] = set()
    for pattern in patterns:
        wanted = os.path.expanduser(pattern.removeprefix("!")).rstrip("/")
        names = (
            name
            for each in (wanted, f"{wanted}/**")
            for name in glob.glob(each, root_dir=workspace, recursive=True, include_hidden=has_hidden)
        )
        files = {path for name in names if (path := Path(os.path.normpath(workspace / name))).is_file()}
        found = found - files if pattern.startswith("!") else found | files
    return sorted(found)


def hash_files(workspace: Path, patterns: list[str]) -> str:
    files = [path for path in matching(workspace, patterns) if path.is_relative_to(workspace)]
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in files]
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else ""


def _artifact(call: Call, name: str) -> Path:
    if "/" in name or name in (".", ".."):
        raise Refusal(f"{name} cannot be an artifact's name; leave out any /")
    return call.setting.scratch / "artifacts" / name


def _upload(call: Call) -> dict[str, str]:
    name, patterns = call.inputs.get("name") or "artifact", call.lines("path")
    if not (files := matching(call.workspace, patterns, call.is_on("include-hidden-files"))):
        if (policy := call.inputs.get("if-no-files-found", "warn")) == "error":
            raise Refusal(f"there are no files for the artifact {name}")
        if policy == "warn":
            say(f"there are no files for the artifact {name}")
        return {}
    starts = [call.path(re.sub(r"[^/]*[*?\[].*", "", each)) for each in patterns if not each.startswith("!")]
    top = os.path.commonpath([each if each.is_dir() else each.parent for each in starts])
    shutil.rmtree(artifact := _artifact(call, name), ignore_errors=True)
    for path in files:
        (target := artifact / path.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return {}


def _download(call: Call) -> dict[str, str]:
    if call.inputs.get("run-id", "") not in ("", call.setting.variables["GITHUB_RUN_ID"]):
        raise Refusal("only a runner of Actions can download another run's artifact; use `gh run download`")
    target = call.path(call.inputs.get("path", ""))
    if name := call.inputs.get("name"):
        if not (artifact := _artifact(call, name)).is_dir():
            raise Refusal(f"no earlier job uploaded the artifact {name}")
        copy(artifact, target)
    else:
        found = sorted((call.setting.scratch / "artifacts").glob(call.inputs.get("pattern") or "*"))
        for artifact in found:
            copy(artifact, target if call.is_on("merge-multiple") or len(found) == 1 else target / artifact.name)
    return {"download-path": str(target)}


def _cache_of(call: Call) -> Cache:
    """Each job has other directories, so a cache knows its paths without them."""
    paths = [call.path(line) for line in call.lines("path")]
    if any(re.search(r"[*?]|\A!", line) for line in call.lines("path")):
        say("a cache here keeps only the paths that have no pattern")
    names = [str(path).replace(str(call.temporary), "$T").replace(str(call.workspace), "$W") for path in paths]
    # What lies elsewhere, such as in the author's home, lasts anyway and must not be overwritten.
    return Cache(call.setting.state, {name: path for name, path in zip(names, paths, strict=True) if name[0] == "$"})


def _restore(call: Call) -> dict[str, str]:
    key = call.inputs.get("key", "")
    found = _cache_of(call).restore([key, *call.lines("restore-keys")])
    if not found and call.is_on("fail-on-cache-miss"):
        raise Refusal(f"there is no cache for the key {key}")
    hit = {"cache-hit": str(found == key).lower(), "cache-matched-key": found} if found else {}
    return {"cache-primary-key": key} | hit


def _save(call: Call) -> dict[str, str]:
    _cache_of(call).save(call.inputs.get("key", ""))
    return {}


def _restore_then_save(call: Call) -> dict[str, str]:
    if (outputs := _restore(call)).get("cache-hit") != "true":
        call.afterwards.append(lambda: _save(call))
    return outputs


_STAND_INS: dict[str, StandIn] = {
    "actions/checkout": _checkout,
    "actions/upload-artifact": _upload,
    "actions/download-artifact": _download,
    "actions/cache": _restore_then_save,
    "actions/cache/restore": _restore,
    "actions/cache/save": _save,
}

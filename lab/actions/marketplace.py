"""Stand-ins for the marketplace actions that locks use: `python marketplace.py ACTION`, with a step's variables.

Each refuses and loses what the real one does. An input that is not listed here fails the step.
"""

import base64
import os
import re
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

ACTIONS = {}


def action(name):
    return lambda function: ACTIONS.setdefault(name, function)


def _store(*names):
    (directory := Path(os.environ["LAB_ACTIONS_STORE"], *names)).mkdir(parents=True, exist_ok=True)
    return directory


def _is_set(text):
    return {"true": True, "false": False}[text.lower()]


@action("actions/checkout")
def checkout(*, repository="", ref="", path="", fetch_depth="1", sparse_checkout="", persist_credentials="true"):
    job, directory = os.environ, Path(path).resolve()
    if not directory.is_relative_to(Path(job["GITHUB_WORKSPACE"]).resolve()):
        sys.exit(f"Repository path '{directory}' is not under the workspace")
    url = f"{job['GITHUB_SERVER_URL']}/{repository or job['GITHUB_REPOSITORY']}"
    secret = base64.b64encode(f"x-access-token:{job['LAB_ACTIONS_TOKEN']}-{job['GITHUB_JOB']}".encode()).decode()
    header = f"http.{job['GITHUB_SERVER_URL']}/.extraheader", f"AUTHORIZATION: basic {secret}"

    def git(*arguments):
        subprocess.run(["git", "-C", directory, "-c", "=".join(header), *arguments], check=True)

    if (directory / ".git").exists():
        git("clean", "-qffdx")
    else:
        directory.mkdir(parents=True, exist_ok=True)
        for each in directory.iterdir():
            shutil.rmtree(each) if each.is_dir() else each.unlink()
        git("init", "-q", "--initial-branch=master")
        git("remote", "add", "origin", url)
    if re.fullmatch("[0-9a-f]{40}", ref):
        commit, ref = ref, ""
    else:
        commit, ref = (ref, ref) if ref else (job["GITHUB_SHA"], job["GITHUB_REF"])
    branch = "" if ref.startswith(("refs/pull/", "refs/tags/")) else ref.removeprefix("refs/heads/")
    local = f"refs/remotes/origin/{branch}" if branch else ref.replace("refs/pull/", "refs/remotes/pull/")
    if fetch_depth == "0":
        whole = ["--unshallow"] * (directory / ".git/shallow").exists()
        git("fetch", "-q", *whole, "origin", "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
    depth = [f"--depth={fetch_depth}"] * (fetch_depth != "0")
    git("fetch", "-q", "--no-tags", *depth, "origin", f"+{commit}:{local}" if local else commit)
    if sparse_checkout:
        git("sparse-checkout", "set", "--cone", *sparse_checkout.splitlines())
    git("checkout", "-qf", *["-B", branch] * bool(branch), local or commit)
    if _is_set(persist_credentials):
        git("config", *header)


@action("actions/upload-artifact")
def upload(*, path, name="artifact", if_no_files_found="warn", include_hidden_files="false", overwrite="false"):
    """Only files travel, without their modes."""
    top = Path(path) if Path(path).is_dir() else Path(path).parent
    found = [each.relative_to(top) for each in (Path(path), *Path(path).rglob("*")) if each.is_file()]
    found = [each for each in found if _is_set(include_hidden_files) or "/." not in f"/{each}"]
    if not found:
        print(f"No files were found with the provided path: {path}")
        sys.exit(if_no_files_found == "error")
    for each in (name.replace("/", ":"), *found):
        if re.search(r'[":<>|*?\r\n]', str(each)):
            sys.exit(f"The path for one of the files in artifact is not valid: {each}")
    if (kept := _store("artifacts", os.environ["GITHUB_RUN_ID"]) / name).exists():
        if not _is_set(overwrite):
            sys.exit("Conflict: an artifact with this name already exists on the workflow run")
        shutil.rmtree(kept)
    for each in found:
        (kept / each).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(top / each, kept / each)


@action("actions/download-artifact")
def download(*, name, path="."):
    if not (kept := _store("artifacts", os.environ["GITHUB_RUN_ID"]) / name).exists():
        sys.exit(f"Artifact not found for name: {name}")
    shutil.copytree(kept, path, dirs_exist_ok=True)


def _caches(path, *keys):
    """A cache is found by its path too. A runner keeps its RUNNER_TEMP, but act makes one for each job."""
    if any("," in key or len(key) > 512 for key in keys):
        sys.exit("Key Validation Error: a key has at most 512 characters, and no comma")
    return _store("caches", sha256(path.replace(os.environ["RUNNER_TEMP"], "").encode()).hexdigest())


@action("actions/cache/restore")
def restore(*, path, key, restore_keys=""):
    keys = [key, *restore_keys.splitlines()]
    newest_first = sorted(_caches(path, *keys).iterdir(), key=os.path.getmtime, reverse=True)
    for found in (each for start in keys for each in newest_first if (each / "key").read_text().startswith(start)):
        shutil.copytree(found / "files", path, symlinks=True, dirs_exist_ok=True)
        print(f"Cache restored from key: {(found / 'key').read_text()}")
        return
    print("Cache not found")


@action("actions/cache/save")
def save(*, path, key):
    """As in the real one, neither failure fails the step."""
    if (kept := _caches(path, key) / sha256(key.encode()).hexdigest()).exists() or not os.path.exists(path):
        print(f"Failed to save: the key {key} is taken, or the path does not exist")
        return
    kept.mkdir()
    (kept / "key").write_text(key)
    shutil.copytree(path, kept / "files", symlinks=True)


if __name__ == "__main__":
    given = {name[6:].lower().replace("-", "_"): text for name, text in os.environ.items() if name[:6] == "INPUT_"}
    ACTIONS[sys.argv[1]](**{name: text.strip() for name, text in given.items()})

"""The workspace, mounts, and what stays out of sight in them."""

import os

from sandboxd.awf.call import Call
from sandboxd.awf.logs.places import behind_sudo
from sandboxd.cli.run import current_directory
from sandboxd.errors import Refusal, explain
from sandboxd.paths import is_below, is_within, rebase

GH_AW_DIRECTORY = "/tmp/gh-aw"
_SESSIONS = ".copilot/session-state"
_DOCKER_SOCKETS = ("/run/docker.sock", "/var/run/docker.sock")

Mounts = dict[str, tuple[str, str]]  # the source and the mode, by the place in the jail


def translate(call: Call) -> None:
    settings = call.settings
    workspace = os.path.realpath(call.environment.get("GITHUB_WORKSPACE") or current_directory())
    home = os.path.realpath(call.environment.get("HOME") or os.path.expanduser("~"))
    mounts: Mounts = {}
    if is_within(home, workspace) or _is_a_home(workspace):
        call.warnings.append(f"{workspace} is or holds a home, so it is not shared; run from a project's directory")
    else:
        mounts[workspace] = workspace, "rw"
    if call.is_compiled:
        _share_what_gh_aw_expects(call, mounts, home)
    mounts |= _named(call, workspace)
    if directory := settings.get("logging.sessionStateDir"):
        mounts[f"{home}/{_SESSIONS}"] = _made(call, os.path.realpath(directory)), "rw"
    if "filesystem.allowWrite" in settings.values:
        mounts = _narrowed(call, mounts)

    if mounts.get(workspace) == (workspace, "rw"):
        del mounts[workspace]
    else:
        workspace = call.make_scratch()  # every run has one, and may write to it
    call.put("workspace", workspace)
    call.put("live", True)
    call.put("mount", [f"{source}:{at}:{mode}" for at, (source, mode) in mounts.items()])
    gateway_logs = f"{GH_AW_DIRECTORY}/mcp-logs"  # with its secrets
    if any(is_within(gateway_logs, source) for source in (workspace, *(source for source, _ in mounts.values()))):
        _hide(call, gateway_logs)
    call.put("workdir", _in_the_jail(settings.get("container.containerWorkDir") or "~"))


def _is_a_home(path: str) -> bool:
    """Under sudo, HOME is not that of whoever typed the command."""
    return path in ("/home", "/root") or os.path.dirname(path) == "/home"


def _share_what_gh_aw_expects(call: Call, mounts: Mounts, home: str) -> None:
    """AWF shares /tmp and ~/.copilot. Earlier steps leave a prompt and settings there, and later ones read sessions."""
    copilot, sessions = f"{home}/.copilot", f"{home}/{_SESSIONS}"
    if _is_own_directory(GH_AW_DIRECTORY):
        mounts[GH_AW_DIRECTORY] = GH_AW_DIRECTORY, "rw"
    if _is_own_directory(copilot):
        mounts[copilot] = copilot, "copy"
        _hide(call, f"{copilot}/config.json")  # where it keeps a login
        if not call.settings.get("logging.sessionStateDir") and _is_own_directory(_made(call, sessions)):
            mounts[sessions] = sessions, "rw"


def _hide(call: Call, path: str) -> None:
    if os.path.exists(path):  # or the summary would say that it matched nothing
        call.put("hide", [path])


def _is_own_directory(path: str) -> bool:
    """Not a link, nor another user's: anyone can make a name in /tmp."""
    is_directory = os.path.isdir(path) and not os.path.islink(path)
    return is_directory and os.stat(path).st_uid in (os.geteuid(), *(behind_sudo() or ())[:1])


def _named(call: Call, workspace: str) -> Mounts:
    name = "container.mounts"
    mounts: Mounts = {}
    for text in map(str, call.settings.get(name, ())):
        source, _, rest = os.path.expandvars(text).partition(":")
        at, *modes = rest.split(":")
        if not (source.startswith("/") and at.startswith("/")) or modes not in ([], ["ro"], ["rw"]):
            raise call.settings.refusal(name, f"{text[:200]!r} is not SRC:DST[:ro|rw] with two absolute paths")
        source, at, mode = os.path.realpath(source), _in_the_jail(at), (modes or ["rw"])[0]
        sockets = [*_DOCKER_SOCKETS, call.environment.get("DOCKER_HOST", "").removeprefix("unix://")]
        for socket in (os.path.realpath(path) for path in sockets if path.startswith("/")):
            if socket == source or (mode == "rw" and is_below(socket, source)):
                raise call.settings.refusal(name, f"{text} would share the Docker socket, which is root on the host")
        at = workspace if os.path.realpath(at) == workspace else at
        if mounts.setdefault(at, (source, mode)) != (source, mode):
            raise call.settings.refusal(name, f"{at} is mounted in two ways; keep one")
    return mounts


def _in_the_jail(path: str) -> str:
    """AWF's root lies at /host."""
    path = os.path.normpath(path).replace("//", "/")
    return rebase(path, "/host", "/") if is_within(path, "/host") else path


def _narrowed(call: Call, mounts: Mounts) -> Mounts:
    name = "filesystem.allowWrite"
    allowed = [*map(_in_the_jail, call.settings.get(name))]
    narrowed = dict(mounts)
    for at, (source, mode) in mounts.items():
        if mode == "rw" and not any(is_within(at, path) for path in allowed):
            narrowed[at] = source, "ro"
    for path in allowed:
        if not path.startswith("/"):
            raise call.settings.refusal(name, f"{path} is not an absolute path")
        at = max((each for each in mounts if is_within(path, each)), key=len, default="")
        if at and mounts[at][1] == "rw" and narrowed[at][1] == "ro":
            source = os.path.realpath(rebase(path, at, mounts[at][0]))
            if not os.path.exists(source) or not is_within(source, mounts[at][0]):
                raise call.settings.refusal(name, f"{path} does not exist, or is a link that leads out of {at}")
            narrowed[path] = source, "rw"
    return narrowed


def _made(call: Call, path: str) -> str:
    try:
        if not call.settings.get("--dry-run") and not os.path.lexists(path):
            os.makedirs(path, exist_ok=True)
            if owner := behind_sudo():
                os.chown(path, *owner, follow_symlinks=False)
    except OSError as error:
        raise Refusal(f"cannot make {explain(error)}") from None
    return path

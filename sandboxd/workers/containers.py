"""The errand that runs an MCP server's container, through the docker SDK.

The engine gives it no network and none of the policy's mounts. Its first process is a copy of the host's shell, which
blocks on a named pipe while the daemon adds both, and then becomes the image's program.
"""

import encodings.idna  # noqa: F401  (these two are loaded on demand, when the caller may be unable to read them)
import netrc  # noqa: F401
import os
import re
import select
import shutil
import subprocess
from contextlib import suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import LogConfig, Mount, Ulimit

from sandboxd.errors import Refusal
from sandboxd.jail.calls import container_profile
from sandboxd.jail.protocol import HOSTNAME, OWN_ADDRESS, Exited
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.privileges import become
from sandboxd.workers.neighbours import USUAL_ENGINE
from sandboxd.workers.tooling import STREAMS, RunContainer, Waiting

_GATE = "/.sandboxd"
_HOME = "/tmp"
_SCRATCH = "rw,exec,nosuid,nodev,mode=1777"


def run(channel: Channel, job: RunContainer) -> None:
    gate, profile = _make_gate(job.gate, job.uid), container_profile(job.writes_directly)
    become(job.user)
    os.environ.update(job.settings)
    address = job.settings.get("DOCKER_HOST", USUAL_ENGINE)
    if not address.startswith("unix://"):
        raise Refusal("DOCKER_HOST must be a unix:// socket, since a container is confined on this machine")
    try:
        engine = docker.APIClient(address, version="auto")
    except DockerException as error:
        raise Refusal(_no_engine(address, error)) from None
    try:
        name = _create(engine, job, gate, profile)
        try:
            _supervise(channel, engine, name)
        finally:
            with suppress(APIError):
                engine.remove_container(name, v=True, force=True)
    except (DockerException, OSError) as error:
        raise Refusal(f"docker cannot run {job.image}: {getattr(error, 'explanation', None) or error}") from None
    channel.send(Ready())


def _no_engine(address: str, error: DockerException) -> str:
    if "PermissionError" in str(error):
        return f"you may not use {address}; join its group, or have the operator list the image in ceiling.containers"
    return f"no Docker engine answers at {address}; start one, or run the server's program directly"


def _make_gate(directory: str, uid: int) -> list[str]:
    """Returns the start of the entry point. An image may have no shell, and no libraries for ours."""
    listing = subprocess.run(["ldd", "/bin/sh"], env={"PATH": os.defpath}, capture_output=True, text=True, check=True)
    libraries = re.findall(r"=> (/\S+)", listing.stdout)
    loader = re.findall(r"^\s*(/\S+)", listing.stdout, re.MULTILINE)[0]
    for path in ("/bin/sh", loader, *libraries):
        os.chmod(shutil.copy(path, directory), 0o755)
    for name in STREAMS:
        os.mkfifo(pipe := f"{directory}/{name}", 0o600)
        os.chown(pipe, uid, uid)
    script = f'exec <{_GATE}/stdin >{_GATE}/stdout 2>{_GATE}/stderr; exec "$@"'
    return [f"{_GATE}/{os.path.basename(loader)}", "--library-path", _GATE, f"{_GATE}/sh", "-c", script, "container"]


def _image(engine: Any, job: RunContainer) -> dict[str, Any]:
    with suppress(ImageNotFound):
        return dict(engine.inspect_image(name := job.image))
    if not job.may_pull:
        raise DockerException("it is not there, and is pulled only at the start of a run")
    for progress in engine.pull(name, stream=True, decode=True):
        if "error" in progress:
            raise DockerException(progress["error"])
    return dict(engine.inspect_image(name))


def _create(engine: Any, job: RunContainer, gate: list[str], profile: str) -> str:
    image = _image(engine, job)
    settings = image.get("Config") or {}
    program = [job.entrypoint] if job.entrypoint else settings.get("Entrypoint") or []
    arguments = job.command or ([] if job.entrypoint else settings.get("Cmd") or [])
    if not program and not arguments:
        raise Refusal(f"{job.image} names no program; give `entrypoint`")
    # Its root is read-only and its volumes are in memory, so that the run's limits bound all that it writes.
    directories = [at for at, is_directory in job.mountpoints.items() if is_directory]
    scratch = {_HOME, *map(os.path.normpath, settings.get("Volumes") or ()), *directories}
    files = [Mount(at, os.devnull, "bind", read_only=True) for at in job.mountpoints if at not in directories]
    limits = engine.create_host_config(
        network_mode="none",
        dns=[OWN_ADDRESS],
        read_only=True,
        tmpfs=dict.fromkeys(scratch, _SCRATCH),
        mounts=[Mount(_GATE, job.gate, "bind", read_only=True), *files],
        cap_drop=["ALL"],
        security_opt=["no-new-privileges", f"seccomp={profile}"],
        ulimits=[Ulimit(name="core", soft=0, hard=0)],  # the host's core handler would run as root
        ipc_mode="private",
        mem_limit=job.memory_bytes,
        memswap_limit=job.memory_bytes,
        pids_limit=job.pids,
        nano_cpus=job.cpus and round(min(job.cpus, os.cpu_count() or 1) * 1e9),
        log_config=LogConfig(type="none"),
        auto_remove=True,  # even if this process is killed
    )
    created = engine.create_container(
        image["Id"],
        entrypoint=gate,
        command=[*program, *arguments],
        environment={"HOME": _HOME, "USER": "tool"} | job.environment,
        user=f"{job.uid}:{job.uid}",
        hostname=HOSTNAME,
        healthcheck={"test": ["NONE"]},
        labels={"sandboxd": "mcp-server"},
        host_config=limits,
        use_config_proxy=False,
    )
    return str(created["Id"])


def _supervise(channel: Channel, engine: Any, name: str) -> None:
    engine.start(name)
    if not (pid := engine.inspect_container(name)["State"]["Pid"]):
        raise DockerException("it ended at once")
    process = os.pidfd_open(pid)
    # Asked now, since the engine forgets a container as soon as it ends.
    ending = engine.post(f"{engine.base_url}/containers/{name}/wait", stream=True, timeout=None)
    channel.send(Waiting(pid))
    if process in select.select([process, channel.fileno()], [], [])[0]:
        channel.send(Exited(int(ending.json()["StatusCode"])))

"""A virtual machine as old as sandboxd supports: Debian 12, with systemd, cgroup v2, Linux 6.1 and Python 3.11.

`python -m lab.vm build` makes the image, outside the lab since it downloads. `run` boots it, with no network device.
"""

import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lab.places import CHECKOUT

IMAGE = CHECKOUT / ".tools/vm"
GUEST_NAME, GUEST_CHECKOUT, GUEST_VENV = "sandboxd-vm", "/opt/sandboxd", "/opt/venv"

_SITE_PACKAGES = f"{GUEST_VENV}/lib/python3.11/site-packages"
_PACKAGES = "linux-image-amd64 systemd-sysv udev dbus python3 libseccomp2 ca-certificates iproute2 curl git procps"
# Code at new addresses has to be translated anew by the emulator, hence norandmaps.
_KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0"
_EXIT_MARK = "\nexit status: "

# The job is a tar archive on the second disk. It prints to the second serial port; the first is the console.
# stty waits until all of that has been sent.
_JOB_UNIT = f"""\
[Unit]
Wants=dev-vdb.device dbus.service
After=dev-vdb.device dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Environment=HOME=/root LANG=C.UTF-8 TERM=dumb PATH={GUEST_VENV}/bin:/usr/sbin:/usr/bin
ExecStart=sh -c 'exec >/dev/ttyS1 2>&1; tar -xf /dev/vdb -C / && cd {GUEST_CHECKOUT} && sh -e /job; \\
    echo; echo "{_EXIT_MARK.lstrip()}$$?"; stty -F /dev/ttyS1 drain sane'
"""
_FILES = {
    "/etc/systemd/system/job.service": _JOB_UNIT,
    "/etc/hostname": f"{GUEST_NAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost {GUEST_NAME}\n",
    "/etc/resolv.conf": "",
    # What an editable install would make.
    f"{_SITE_PACKAGES}/sandboxd.pth": f"{GUEST_CHECKOUT}\n",
    f"{GUEST_VENV}/bin/sandboxd": f"#!{GUEST_VENV}/bin/python\nfrom sandboxd.cli import main\nexit(main())\n",
}


def find_mirror() -> str:
    """This machine's Debian mirror. Exits if the image cannot be built here."""
    system = platform.freedesktop_os_release()
    if (system["ID"], platform.machine()) != ("debian", "x86_64"):
        raise SystemExit(
            f"The test VM is built from this machine's apt mirror and with its processor, so it needs Debian on "
            f"x86_64, and this is {system['PRETTY_NAME']} on {platform.machine()}. Use a Debian 12 container or host."
        )
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = _output(*query, f"Release: {system.get('VERSION_CODENAME')}", "Component: main").split()
    if not mirrors:
        raise SystemExit("The test VM needs a Debian mirror, and apt's sources name none for this release.")
    return mirrors[0]


def build() -> None:
    """As root, in a mount namespace of its own."""
    os.umask(0o022)
    shutil.rmtree(IMAGE, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="sandboxd-vm-", dir="/var/tmp") as scratch:
        root = f"{scratch}/root"
        # A small initramfs is quick to make and to unpack.
        initramfs = (
            'mkdir -p "$1/etc/initramfs-tools/conf.d" && cd "$1/etc/initramfs-tools" && '
            r"echo MODULES=list >conf.d/small && printf '%s\n' virtio_pci virtio_blk ext4 >modules"
        )
        options = ["--quiet", "--variant=apt", f"--include={_PACKAGES}", f"--setup-hook={initramfs}"]
        _call("mmdebstrap", *options, "bookworm", root, find_mirror())
        _call("chroot", root, "/usr/bin/python3", "-m", "venv", "--without-pip", GUEST_VENV)
        # Our pip and its configuration, with the guest's Python to choose the wheels and compile them.
        pip = [sys.executable, "-m", "pip", "--python", f"{root}/usr/bin/python3.11", "install", "--quiet"]
        options = ["--disable-pip-version-check", "--root-user-action=ignore", "--only-binary=:all:"]
        _call(*pip, *options, "--target", root + _SITE_PACKAGES, "-r", CHECKOUT / "requirements/test.txt")
        for path, text in _FILES.items():
            Path(root + path).write_text(text)
        Path(f"{root}{GUEST_VENV}/bin/sandboxd").chmod(0o755)
        IMAGE.mkdir(parents=True)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copyfile(f"{root}/{name}", IMAGE / name)
        _call("mke2fs", "-q", "-t", "ext4", "-d", root, IMAGE / "disk", "8G")
    owner = CHECKOUT.stat()
    for path in (IMAGE.parent, IMAGE, *IMAGE.iterdir()):
        os.chown(path, owner.st_uid, owner.st_gid)


def run(script: str, timeout: float, files: Mapping[str, Path]) -> subprocess.CompletedProcess[str]:
    """Boots a throw-away snapshot, and runs a shell script in a copy of the checkout, as root in a systemd unit.

    `files` are copied in, by their paths there.
    """
    if not (IMAGE / "done").exists():
        raise RuntimeError("there is no VM image: run `make .tools/vm/done`")
    with tempfile.TemporaryDirectory() as scratch:
        _pack_job(script, files, Path(scratch, "job.tar"))
        command = [
            *("qemu-system-x86_64", "-accel", "tcg", "-m", "2G", "-smp", "1"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-snapshot"),
            *("-kernel", IMAGE / "vmlinuz", "-initrd", IMAGE / "initrd.img"),
            *("-append", f"{_KERNEL_OPTIONS} systemd.unit=job.service"),
            *("-drive", f"file={IMAGE}/disk,format=raw,if=virtio", "-drive", "file=job.tar,format=raw,if=virtio"),
            *("-serial", "file:console", "-serial", "file:output"),
        ]
        try:
            subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, timeout=timeout, check=True)
            failure = "the VM stopped before its script ended"
        except subprocess.TimeoutExpired:
            failure = f"the VM was still running after {timeout:g} s"
        console, printed = (Path(scratch, name).read_text(errors="replace") for name in ("console", "output"))
    output, mark, status = printed.rpartition(_EXIT_MARK)
    if not mark:
        raise RuntimeError(f"{failure}\n{printed}\nIts console:\n{console}")
    return subprocess.CompletedProcess(script, int(status.split()[0]), output, console)


def _pack_job(script: str, files: Mapping[str, Path], path: Path) -> None:
    """The checkout goes as it is now, with uncommitted work and without what git ignores."""
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    names = _output(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    with tarfile.open(path, "w") as archive:
        for name in names:
            if name and os.path.lexists(CHECKOUT / name):
                archive.add(CHECKOUT / name, f"{GUEST_CHECKOUT}/{name}", recursive=False)
        for name, source in files.items():
            archive.add(source, name)
        job = tarfile.TarInfo("job")
        job.size = len(script.encode())
        archive.addfile(job, io.BytesIO(script.encode()))


def _call(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def main(action: str) -> None:
    if action == "check":
        find_mirror()
    elif os.getpid() == 1:
        build()
    elif action == "build":
        sudo = [] if os.geteuid() == 0 else ["sudo", "-E"]
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*sudo, *namespaces, sys.executable, "-B", "-m", "lab.vm", action]
        os.execvp(command[0], command)
    else:
        raise SystemExit("usage: python -m lab.vm check|build")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))

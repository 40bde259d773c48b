"""An /etc that a test may change, in the lab's mount namespace alone."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.places import scratch

ETC = Path("/etc")
_MARK = "made-by-the-lab"
# What the tests' programs need. This machine's own mirrors and secrets are not among it.
_KEPT = """
    alternatives chromium* debian_version fonts group host.conf hosts java* ld.so.* localtime maven/logging
    maven/m2.conf nsswitch.conf os-release passwd protocols python3* resolv.conf services ssl/openssl.cnf
""".split()


@contextmanager
def own_etc(authority: Path, store: str = "/etc/ssl/certs") -> Iterator[Path]:
    """The system's store of roots holds only `authority`. Red Hat keeps it in /etc/pki/tls/certs, behind a link."""
    scratch()  # refuses outside the lab
    with tempfile.TemporaryDirectory() as directory:
        (copy := Path(directory)).chmod(0o755)
        (copy / _MARK).touch()
        kept = [path.relative_to(ETC) for pattern in _KEPT for path in ETC.glob(pattern)]
        subprocess.run(["cp", "-a", "--parents", *kept, copy], cwd=ETC, check=True)
        subprocess.run(["cp", "--remove-destination", ETC / "resolv.conf", copy], check=True)  # it may be a link
        (roots := copy / Path(store).relative_to(ETC)).mkdir(parents=True)
        shutil.copy(authority, roots / "ca-certificates.crt")
        if not (copy / "ssl/certs").exists():
            (copy / "ssl/certs").symlink_to(store)
        subprocess.run(["mount", "--bind", copy, ETC], check=True)
        try:
            yield ETC
        finally:
            subprocess.run(["umount", "--lazy", ETC], check=True)


def trust_in_java(authority: Path) -> None:
    """Make the store that Debian's JVMs read."""
    _require_own_etc()
    (store := ETC / "ssl/certs/java/cacerts").parent.mkdir()
    arguments = ["-noprompt", "-storetype", "JKS", "-storepass", "changeit", "-keystore", store, "-file", authority]
    subprocess.run(["keytool", "-importcert", *arguments], check=True, capture_output=True)


def add_account(name: str, uid: int, home: Path, shell: str = "/bin/sh") -> None:
    _require_own_etc()
    with (ETC / "passwd").open("a") as accounts:
        accounts.write(f"{name}:*:{uid}:{uid}::{home}:{shell}\n")


def _require_own_etc() -> None:
    if not (ETC / _MARK).exists():
        raise RuntimeError("this would change the machine's /etc: call it within own_etc")

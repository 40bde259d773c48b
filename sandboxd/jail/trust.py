"""Makes the jail's tools trust the run's authority, beside whatever they trust on the host."""

import base64
import glob
import hashlib
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from sandboxd.jail import host
from sandboxd.jail.package_settings import certificates_in, named_bundles
from sandboxd.jail.site import Site
from sandboxd.paths import is_within
from sandboxd.policy.environment import TRUST_VARIABLES
from sandboxd.workspace.git_config import read_small_file

DIRECTORY = "/run/sandboxd-trust"
SUBJECT_HASH = "f3cfa444"  # by which OpenSSL looks the authority's name up in a directory

_BUNDLES = """
    /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/pki/tls/cert.pem /etc/ssl/ca-bundle.pem
    /etc/ssl/cert.pem
""".split()
_BROWSERS = (
    "/etc/chromium",
    "/etc/chromium-browser",
    "/etc/opt/chrome",
    "/etc/opt/chrome_for_testing",
    "/etc/opt/edge",
)
_JKS_MAGIC, _JKS_VERSION, _JKS_TRUSTED = 0xFEEDFEED, 2, 2
_JAVA_PASSWORD = "changeit"
_JKS_SALT = _JAVA_PASSWORD.encode("utf-16-be") + b"Mighty Aphrodite"


class Trust:
    def __init__(self, site: Site, authority: str, home_files: dict[str, str]) -> None:
        self.added = {f"{DIRECTORY}/authority.pem": authority}
        self.added |= {f"{directory}/{SUBJECT_HASH}.0": authority for directory in host.existing(["/etc/ssl/certs"])}
        system = {path: certificates_in(site, path) for path in set(host.existing(_BUNDLES))}
        # The host's files, wherever they show.
        self.rewritten = {path: "".join([*roots, authority]) for path, roots in system.items()}

        # A variable overrides a tool's own settings, so its bundle holds every root that the caller's tools trust.
        named = [site.absolute(value) for name in TRUST_VARIABLES if (value := site.environment.get(name))]
        others = set(host.existing([*named, *named_bundles(site, home_files)])) - system.keys()
        if others or not system:
            every = [*system.values(), *(certificates_in(site, path) for path in sorted(others)), [authority]]
            bundle = f"{DIRECTORY}/bundle.pem"
            self.added[bundle] = "".join(dict.fromkeys(root for roots in every for root in roots))
        else:
            bundle = min(system)
        self.variables = dict.fromkeys(TRUST_VARIABLES, bundle)

        encoded = "".join(authority.splitlines()[1:-1])
        der = base64.b64decode(encoded)
        stores = {path: read_small_file(path) or b"" for path in _java_stores(site)}
        extended = {content: _java_store_with(content, der) for content in set(stores.values())}
        self.rewritten |= {path: os.fsdecode(new) for path, content in stores.items() if (new := extended[content])}
        policy = json.dumps({"CACertificates": [encoded]})
        self.added |= {f"{host.real_path(top)}/policies/managed/sandboxd.json": policy for top in _BROWSERS}


def _java_stores(site: Site) -> set[str]:
    environment = site.environment
    homes = [value for name, value in environment.items() if name.startswith("JAVA_HOME")]
    programs = host.existing(f"{directory}/java" for directory in environment.get("PATH", "").split(":"))
    homes += (os.path.dirname(os.path.dirname(program)) for program in programs)
    for top, pattern in (
        ("/usr/lib/jvm", "*"),
        (environment.get("RUNNER_TOOL_CACHE"), "Java_*/*/*"),
        (site.home, ".sdkman/candidates/java/*"),
        (site.home, ".gradle/jdks/*"),
    ):
        homes += glob.glob(f"{glob.escape(top)}/{pattern}") if top else ()
    names = [
        f"{home}/{jre}lib/security/{name}cacerts" for home in homes for jre in ("", "jre/") for name in ("", "jsse")
    ]
    return {path for path in host.existing(names) if not is_within(path, site.workspace)}


def _java_store_with(store: bytes, certificate: bytes) -> bytes | None:
    """As JKS, which every JVM reads, whatever its own store's type. None if the store cannot be read."""
    count, entries, added = 0, b"", [certificate]
    if store.startswith(struct.pack("!II", _JKS_MAGIC, _JKS_VERSION)):
        count, entries = int.from_bytes(store[8:12]), store[12 : -hashlib.sha1().digest_size]
    elif roots := [*_roots_in_pkcs12(store)]:
        added += roots
    else:
        return None
    for number, der in enumerate(added):
        alias = f"sandboxd-{number}".encode()
        entries += (
            struct.pack(f"!IH{len(alias)}sQH5sI", _JKS_TRUSTED, len(alias), alias, 0, 5, b"X.509", len(der)) + der
        )
    content = struct.pack("!III", _JKS_MAGIC, _JKS_VERSION, count + len(added)) + entries
    return content + hashlib.sha1(_JKS_SALT + content).digest()


def _roots_in_pkcs12(store: bytes) -> Iterator[bytes]:
    from cryptography.hazmat.primitives.serialization import Encoding, pkcs12  # slower than all the rest of a plan

    for password in (None, _JAVA_PASSWORD.encode()):
        with suppress(ValueError):
            roots = pkcs12.load_pkcs12(store, password).additional_certs
            yield from (root.certificate.public_bytes(Encoding.DER) for root in roots)
            return

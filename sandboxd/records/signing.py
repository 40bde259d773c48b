"""The state directory's key, and the seal that ends each line of a record.

While a run goes on, the seal is a MAC: it costs a microsecond, and tells recovery which lines a daemon wrote. From
run.ended on it is an Ed25519 signature, which anyone can check, and which covers every earlier line through `prev`.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from sandboxd import linux

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PUBLIC_KEY = re.compile(r"ed25519:[0-9a-f]{64}")
_SECRET = re.compile(rb"[0-9a-f]{64}\n?")
END_OF_LINE = re.compile(rb'"signature":"([0-9a-f]{128})"}\n')
END_OF_RESULT = re.compile(rb'"signature": "([0-9a-f]{128})"\n}\n')


class Key:
    def __init__(self, state: str) -> None:
        self.path = f"{state}/signing.key"

    @cached_property
    def public(self) -> str:
        """Loads cryptography, which takes as long as building a jail."""
        return f"ed25519:{self._private.public_key().public_bytes_raw().hex()}"

    def seal(self, body: bytes, is_signed: bool) -> bytes:
        """The whole line, given a JSON object less its closing brace."""
        if is_signed:
            body = b'%b,"signer":"%b",' % (body, self.public.encode())
            return b'%b"signature":"%b"}\n' % (body, self.sign(body).encode())
        mac = hashlib.blake2b(body, key=self._secret, digest_size=16, person=b"sandboxd line")
        return b'%b,"mac":"%b"}\n' % (body, mac.hexdigest().encode())

    def has_sealed(self, line: bytes, is_signed: bool) -> bool:
        """Both kinds of seal are deterministic."""
        return line == self.seal(line.rpartition(b',"signer":"' if is_signed else b',"mac":"')[0], is_signed)

    def sign(self, content: bytes) -> str:
        return self._private.sign(_message(content)).hex()

    @cached_property
    def _private(self) -> Ed25519PrivateKey:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return Ed25519PrivateKey.from_private_bytes(self._secret)

    @cached_property
    def _secret(self) -> bytes:
        with linux.closing(os.open(os.path.dirname(self.path), os.O_RDONLY)) as state:
            fcntl.flock(state, fcntl.LOCK_EX)  # daemons that start together must agree on one key
            with suppress(FileNotFoundError), open(self.path, "rb") as file:
                if _SECRET.fullmatch(text := file.read(100)):
                    return bytes.fromhex(text.decode())
                os.rename(self.path, f"{self.path}.damaged")  # as by a power cut before its first sync
            secret = os.urandom(32)
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as made:
                made.write(f"{secret.hex()}\n")
            return secret


def is_signed_by(public_key: str, document: bytes, end: re.Pattern[bytes]) -> bool:
    """Whether a line, or result.json, ends with that key's signature of all the bytes before it."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if not (found := end.fullmatch(document, max(0, document.rfind(b'"signature"')))):
        return False
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key.partition(":")[2]))
    try:
        key.verify(bytes.fromhex(found[1].decode()), _message(document[: found.start()]))
    except InvalidSignature:
        return False
    return True


def _message(content: bytes) -> bytes:
    return b"sandboxd record 1\n" + hashlib.sha256(content).digest()

"""Both ends of inspected TLS: a run's own authority towards the jail, and the host's roots towards servers."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from mitmproxy.certs import dummy_cert
from OpenSSL import SSL

from firewall.names import is_address
from firewall.policy import AUTHORITY_NAME

HTTP1, HTTP2 = b"http/1.1", b"h2"
_LIFETIME = timedelta(days=32)  # longer than any run


class Authority:
    """Its key is made in the firewall's process and never leaves it."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, AUTHORITY_NAME)]), datetime.now(UTC)
        signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        public = self._key.public_key()
        self._certificate = (
            x509.CertificateBuilder(name, name, public, x509.random_serial_number())
            .not_valid_before(now - timedelta(days=2))
            .not_valid_after(now + _LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_only, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        self.pem = self._certificate.public_bytes(serialization.Encoding.PEM).decode()
        self._context_for = lru_cache(256)(self._new_context)

    def accept_as(self, host: str) -> SSL.Connection:
        connection = SSL.Connection(self._context_for(host))
        connection.set_accept_state()
        return connection

    def _new_context(self, host: str) -> SSL.Context:
        name = x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        context = SSL.Context(SSL.TLS_SERVER_METHOD)
        context.set_min_proto_version(SSL.TLS1_2_VERSION)
        context.use_privatekey(self._key)
        context.use_certificate(dummy_cert(self._key, self._certificate, host, [name], "sandboxd").to_cryptography())
        context.set_alpn_select_callback(_choose_protocol)
        return context


@cache
def own_authority() -> Authority:
    """A process serves one run, so a spare may make this while it waits. A warm parent must never call it."""
    return Authority()


def _choose_protocol(connection: SSL.Connection, offers: list[bytes]) -> bytes:
    """No server is dialled before a request is allowed, so the choice is the one that any server speaks."""
    return next((each for each in (HTTP1, HTTP2) if each in offers), SSL.NO_OVERLAPPING_PROTOCOLS)  # type: ignore[return-value]


class Roots:
    def __init__(self, file: str, directory: str) -> None:
        system = ssl.get_default_verify_paths()
        self._context = SSL.Context(SSL.TLS_CLIENT_METHOD)
        self._context.set_min_proto_version(SSL.TLS1_2_VERSION)
        self._context.set_verify(SSL.VERIFY_PEER)
        places = (file or None, directory or None) if file or directory else (system.cafile, system.capath)
        if any(places):
            self._context.load_verify_locations(*places)

    def connect_to(self, host: str, offers: list[bytes]) -> SSL.Connection:
        connection = SSL.Connection(self._context)
        # pyOpenSSL has no public way to check a name; mitmproxy's own proxy makes these calls.
        library = SSL._lib  # type: ignore[attr-defined]
        expected = library.SSL_get0_param(connection._ssl)
        library.X509_VERIFY_PARAM_set_hostflags(expected, library.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS)
        if is_address(host):
            packed = ipaddress.ip_address(host).packed
            is_set = library.X509_VERIFY_PARAM_set1_ip(expected, packed, len(packed))
        else:
            connection.set_tlsext_host_name(host.encode())
            is_set = library.X509_VERIFY_PARAM_set1_host(expected, host.encode(), len(host))
        if not is_set:
            raise OSError(f"cannot check a certificate for {host}")
        connection.set_alpn_protos(offers)
        connection.set_connect_state()
        return connection

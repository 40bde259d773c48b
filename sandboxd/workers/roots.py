"""The authorities that a service trusts."""

import ssl

from sandboxd.errors import Refusal, explain


def load_roots(file: str, directory: str) -> ssl.SSLContext | Refusal:
    try:
        trust = ssl.create_default_context(cafile=file or None, capath=directory or None)
    except OSError as error:
        return Refusal(f"cannot load the daemon's SSL_CERT_FILE {file}: {explain(error)}")
    # Company CAs often lack the extensions that Python 3.13 began to insist on, and curl does not.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return trust

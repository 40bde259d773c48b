"""Where packages come from, told without the credentials that often ride in the same value."""

import re

from sandboxd.policy.credentials import holds_a_credential

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_CONDA_TOKEN = re.compile(r"(://[^/\s]+(?:/conda)?)/t/[\w-]+")
_URL = re.compile(r"""://([^/\s,|"']*)([^\s,|"']*)""")
_HOST_AND_PORT = re.compile(r"(?:[\w.${}-]*|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")
_USERINFO_WITHOUT_SCHEME = re.compile(r":[^/\s:@]++@")
# Some registries take a token as a part of the path. It is long, and unlike a name it is random.
_RANDOM_SEGMENT = re.compile(r"/(?:[0-9a-f]{32,}|(?=[\w-]*[a-z])(?=[\w-]*[A-Z])(?=[\w-]*[0-9])[\w-]{16,})(?:/|$)")


def without_credentials(value: str) -> str | None:
    """A setting that may hold URLs, less their users and passwords. None if what is left could hold a secret."""
    value = _CONDA_TOKEN.sub(r"\1", _USERINFO.sub("", value))
    for authority, path in _URL.findall(value):
        # A password with a slash or a space in it leaves its start where the port would be.
        host = _HOST_AND_PORT.fullmatch(authority)
        if not host or (host[1] and re.search("[^/]@", path)) or "?" in path or _RANDOM_SEGMENT.search(path):
            return None
    return None if holds_a_credential(value) or _USERINFO_WITHOUT_SCHEME.search(value) else value

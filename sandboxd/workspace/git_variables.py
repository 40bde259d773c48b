"""Settings for a git of our own, given as variables, since anyone can read its arguments. No I/O."""

import base64
import os
from collections.abc import Mapping


def token_header(token: str) -> str:
    """For `http.extraHeader`."""
    return f"Authorization: Basic {base64.b64encode(os.fsencode(f'x-access-token:{token}')).decode()}"


def as_variables(settings: Mapping[str, str]) -> dict[str, str]:
    variables = {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables

"""The variables with which a stage's own git reads one repository."""

import base64
from collections.abc import Mapping


def git_environment(environment: Mapping[str, str], url: str) -> dict[str, str]:
    """The job's token is in no argument and no file, and goes only to `url`."""
    settings = {"http.followRedirects": "false", "credential.helper": "", "gc.auto": "0", "maintenance.auto": "0"}
    if token := environment.get("GITHUB_TOKEN", "").strip():
        encoded = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        settings[f"http.{url}.extraHeader"] = f"Authorization: Basic {encoded}"
    variables = {name: value for name, value in environment.items() if name[:4] != "GIT_" or name[:8] == "GIT_SSL_"}
    variables |= {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(settings))}
    for index, (key, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables

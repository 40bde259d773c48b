"""Finds a credential by its shape.

Only the patterns of detect-secrets' plugins are used. Its scan is not, since that obeys comments in the text and
may send what it finds to the issuer. docs/gates.md says why the other plugins are left out.
"""

import re
from collections.abc import Callable

from detect_secrets.plugins.artifactory import ArtifactoryDetector
from detect_secrets.plugins.aws import AWSKeyDetector
from detect_secrets.plugins.azure_storage_key import AzureStorageKeyDetector
from detect_secrets.plugins.base import RegexBasedDetector
from detect_secrets.plugins.discord import DiscordBotTokenDetector
from detect_secrets.plugins.github_token import GitHubTokenDetector
from detect_secrets.plugins.gitlab_token import GitLabTokenDetector
from detect_secrets.plugins.mailchimp import MailchimpDetector
from detect_secrets.plugins.private_key import PrivateKeyDetector
from detect_secrets.plugins.pypi_token import PypiTokenDetector
from detect_secrets.plugins.sendgrid import SendGridDetector
from detect_secrets.plugins.slack import SlackDetector
from detect_secrets.plugins.square_oauth import SquareOAuthDetector
from detect_secrets.plugins.stripe import StripeDetector
from detect_secrets.plugins.telegram_token import TelegramBotTokenDetector
from detect_secrets.plugins.twilio import TwilioKeyDetector

from sandboxd.policy.credentials import SHAPE as OWN_SHAPES

Test = Callable[[re.Match[str]], object]

_RUN = re.compile("[A-Za-z0-9]{16,}")
_TURN = re.compile("[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
_BASE64 = re.compile("[A-Za-z0-9+/]")
_KEY_MATERIAL = re.compile("[A-Za-z0-9+/]{40}")
_ISSUED = re.compile(
    r"github_pat_\w{60}|sk-(ant|proj)-[\w-]{40}|AIza[\w-]{35}\Z|(npm|hf)_|eyJ[\w-]+\.eyJ|-----.*\n\w{16}"
)


def _looks_random(found: re.Match[str]) -> bool:
    """Random text turns between case and digits at almost every other character, and a name far less often."""
    return any(4 * len(_TURN.findall(run)) >= len(run) for run in _RUN.findall(found[0][:4096]))


def _stands_alone(found: re.Match[str]) -> bool:
    """A short prefix turns up by chance inside any long base64."""
    text, (start, end) = found.string, found.span()
    return not (start and _BASE64.match(text, start - 1)) and not _BASE64.match(text, end)


def _is_aws_key(found: re.Match[str]) -> bool:
    """Its rarer prefixes also begin DNA and words in capitals."""
    return bool(found.lastindex) or (_stands_alone(found) and (found[0][:4] == "AKIA" or not found[0].isalpha()))


def _has_a_body(found: re.Match[str]) -> object:
    """Code that reads keys names their first line."""
    return _KEY_MATERIAL.search(found.string, found.end(), found.end() + 200)


def _is_real(found: re.Match[str]) -> bool:
    """sandboxd's shapes are made for masking, so they also take `password = os.environ[...]`."""
    return bool(_ISSUED.match(found[0])) or _looks_random(found)


_PLUGINS: list[tuple[RegexBasedDetector, Test]] = [
    (GitHubTokenDetector(), bool),
    (GitLabTokenDetector(), bool),
    (AzureStorageKeyDetector(), bool),
    (PypiTokenDetector(), bool),
    (SendGridDetector(), bool),
    (SlackDetector(), bool),
    (SquareOAuthDetector(), bool),
    (StripeDetector(), bool),
    (AWSKeyDetector(), _is_aws_key),
    (PrivateKeyDetector(), _has_a_body),
    (ArtifactoryDetector(), _looks_random),
    (DiscordBotTokenDetector(), _looks_random),
    (MailchimpDetector(), _stands_alone),
    (TelegramBotTokenDetector(), _looks_random),
    (TwilioKeyDetector(), _stands_alone),
]
SHAPES: list[tuple[str, re.Pattern[str], Test]] = [
    *((str(plugin.secret_type), pattern, test) for plugin, test in _PLUGINS for pattern in plugin.denylist),
    ("key, token or password", OWN_SHAPES, _is_real),
]


def find_shape(data: bytes) -> tuple[str, int] | None:
    """The kind and the line of one."""
    text = data.decode("latin-1").replace("\\_", "_")  # as Markdown shows it
    for kind, pattern, test in SHAPES:
        if found := next(filter(test, pattern.finditer(text)), None):
            return f"what looks like a secret ({kind})", text.count("\n", 0, found.start() + 1) + 1
    return None

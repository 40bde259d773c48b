"""Closes what `expires` marked, once its time has come."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from sandboxd.errors import Refusal, explain
from sandboxd.outputs import marks
from sandboxd.outputs.applying import discussions
from sandboxd.outputs.context import Context
from sandboxd.outputs.github import Client, Failed, pause_from, token_from
from sandboxd.outputs.item import Json


def close_expired(context: Context, environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the URL of each that it closes, of any workflow that wrote as the token's account. Raises Refusal."""
    if not context.repository:
        raise Refusal("no repository is named; set GITHUB_REPOSITORY")
    with ExitStack() as stack:
        try:
            yield from _close(
                Client(token_from(environment), context, pause_from(environment), stack), context.repository
            )
        except Failed as failure:
            raise Refusal(str(failure)) from None
        except Exception as error:  # an answer of a form that GitHub does not describe
            raise Refusal(explain(error)) from None


def _close(client: Client, repo: str) -> Iterator[str]:
    def is_due(post: Json) -> bool:
        when = marks.of(post, marks.EXPIRES) or ""
        return bool(re.match(r"\d{4}-\d\d-\d\dT", when)) and when <= marks.time_in(0) and client.wrote(post)

    at = f"/repos/{repo}"
    for post in filter(is_due, client.listing(f"{at}/issues", creator=client.login)):
        if "pull_request" in post:
            client.write("PATCH", f"{at}/pulls/{post['number']}", {"state": "closed"})
        else:
            client.write("PATCH", f"{at}/issues/{post['number']}", {"state": "closed", "state_reason": "not_planned"})
        yield post["html_url"]
    if client.get(at).get("has_discussions"):
        for post in [*filter(is_due, discussions.newest(client, repo, ["OPEN"]))]:
            client.mutate("closeDiscussion", {"discussionId": post["node_id"], "reason": "OUTDATED"})
            yield post["html_url"]

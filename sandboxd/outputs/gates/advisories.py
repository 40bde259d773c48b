"""Asks GitHub's database of global advisories."""

from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec import Struct

from sandboxd.outputs.item import Rejected

MAX_REQUESTS = 500
TIMEOUT_SECONDS = 30


class Package(Struct):
    name: str | None = None


class Vulnerability(Struct):
    package: Package | None = None
    vulnerable_version_range: str | None = None
    first_patched_version: str | None = None


class Advisory(Struct):
    ghsa_id: str
    severity: str
    vulnerabilities: list[Vulnerability] | None
    withdrawn_at: str | None = None


class Database:
    def __init__(self, url: str, token: str) -> None:
        self._url, self._token = url, token
        self._answers: dict[tuple[str, ...], list[Advisory]] = {}
        self._requests = 0
        # An Enterprise Server's copy is empty until it is synchronised, and would then pass everything.
        self._is_stocked = urlsplit(url).hostname == "api.github.com"
        self._failure: Rejected | None = None  # kept, so that each item does not wait for it again

    def ask(self, kind: str, ecosystem: str, packages: list[str]) -> list[Advisory]:
        """Each of `packages` is NAME or NAME@VERSION. Raises Rejected."""
        if not self._is_stocked:
            self._pages({"type": "reviewed"}, is_sample=True)
            self._is_stocked = True
        if (key := (kind, ecosystem, *packages)) not in self._answers:
            found = self._pages({"type": kind, "ecosystem": ecosystem, "affects": ",".join(packages)})
            self._answers[key] = [each for each in found if not each.withdrawn_at]
        return self._answers[key]

    def _pages(self, query: dict[str, str], is_sample: bool = False) -> list[Advisory]:
        if self._failure:
            raise self._failure
        from githubkit import GitHub  # slow to load
        from githubkit.exception import GitHubException, RequestFailed
        from githubkit.retry import RetryServerError

        github = GitHub(
            self._token or None,
            base_url=self._url,
            timeout=TIMEOUT_SECONDS,
            follow_redirects=False,
            http_cache=False,
            auto_retry=RetryServerError(1),
        )
        found: list[Advisory] = []
        problem = f"it would take over {MAX_REQUESTS} requests"
        try:
            while self._requests < MAX_REQUESTS:
                self._requests += 1
                size = "1" if is_sample else "100"
                reply = github.request("GET", "/advisories", params={**query, "per_page": size}).raw_response
                found += msgspec.json.decode(reply.content, type=list[Advisory])
                if is_sample and not found:
                    problem = "its database is empty"
                    break
                if is_sample or "next" not in reply.links:
                    return found
                # Only the cursor is taken from the link, so the token goes to no other address.
                query["after"] = parse_qs(urlsplit(reply.links["next"]["url"]).query)["after"][0]
        except RequestFailed as error:
            status = error.response.status_code
            is_limit = status in (403, 429) and not self._token
            problem = f"it answered {status}" + ", and its rate limit is low without GITHUB_TOKEN" * is_limit
        except (GitHubException, OSError):
            problem = "it cannot be reached"
        except (ValueError, KeyError):
            problem = "its answer is not a list of advisories"
        self._failure = Rejected(
            f"new dependencies cannot be checked at {self._url}/advisories: {problem};"
            " try again, or set `gates.advisories-url` or `gates.dependencies: false`"
        )
        raise self._failure

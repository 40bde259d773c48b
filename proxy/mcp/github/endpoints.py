"""The REST endpoints that `gh` may GET. The first match decides; a named group is a subject to judge."""

import re
from typing import NamedTuple

from proxy.mcp.github.reading import Kind


class Endpoint(NamedTuple):
    path: re.Pattern[str]
    kind: Kind
    media: tuple[str, ...] = ()  # formats besides JSON, which are files and pass unchanged


def _anywhere(path: str, kind: Kind, *media: str) -> Endpoint:
    return Endpoint(re.compile(path.replace("#", "[0-9]+")), kind, media)


def _in_repository(path: str, kind: Kind, *media: str) -> Endpoint:
    return _anywhere(f"/repos/(?P<repository>[^/]+/[^/]+)(?:{path})", kind, *media)


ENDPOINTS = (
    _in_repository("|/languages|/topics|/tags|/branches|/branches/[^/]+|/contributors", Kind.PLAIN),
    _in_repository("/labels(/.+)?|/milestones(/#)?|/issues/#/labels", Kind.PLAIN),
    _in_repository(
        "/releases(/#(/assets)?|/latest|/tags/.+)?|/git/(refs?|matching-refs)/(heads|tags)(/.*)?", Kind.PLAIN
    ),
    _in_repository("/contents(/.*)?|/readme|/license", Kind.FILES, "raw"),
    _in_repository("/issues(/#(/sub_issues|/parent|/dependencies/(blocked_by|blocking))?)?|/pulls", Kind.ISSUES),
    _in_repository("/issues/#/comments|/(issues|pulls)/comments(/#)?", Kind.COMMENTS),
    _in_repository("/pulls/(?P<pull>#)", Kind.ISSUES, "diff", "patch"),
    _in_repository("/pulls/(?P<pull>#)/files", Kind.FILES),
    _in_repository("/pulls/(?P<pull>#)/commits", Kind.PLAIN),
    _in_repository("/pulls/(?P<pull>#)/(comments|reviews(/#(/comments)?)?)", Kind.COMMENTS),
    _in_repository("/commits", Kind.PLAIN),
    _in_repository("/commits/(?P<ref>.+)/pulls", Kind.ISSUES),
    _in_repository("/commits/(?P<ref>.+)/comments", Kind.COMMENTS),
    _in_repository("/commits/(?P<ref>.+)/(status|statuses|check-runs)", Kind.PLAIN),
    _in_repository("/commits/(?P<ref>.+)", Kind.PLAIN, "diff", "patch", "sha"),
    _in_repository(r"/compare/(?P<ref>.+?)\.\.\.(?P<ref_2>.+)", Kind.PLAIN, "diff", "patch"),
    _in_repository("/git/(trees|blobs)/(?P<ref>.+)", Kind.FILES, "raw"),
    _in_repository("/git/commits/(?P<ref>.+)", Kind.PLAIN),
    _in_repository("/actions/workflows(/[^/]+)?", Kind.PLAIN),
    _in_repository("/actions/(workflows/[^/]+/runs|runs(/#(/attempts/#)?)?)", Kind.RUNS),
    _in_repository("/actions/runs/(?P<run>#)(/attempts/#)?/(jobs|artifacts|timing)", Kind.PLAIN),
    _in_repository("/actions/runs/(?P<run>#)(/attempts/#)?/logs", Kind.FILES),
    _in_repository("/actions/jobs/(?P<job>#)/logs", Kind.FILES),
    _in_repository("/(actions/jobs|check-runs)/(?P<job>#)(/annotations)?", Kind.PLAIN),
    _in_repository("/(code-scanning|dependabot)/alerts(/#)?", Kind.PLAIN),
    _in_repository("/secret-scanning/alerts(/#)?|/collaborators(/[^/]+/permission)?", Kind.PRIVATE),
    _in_repository("/security-advisories", Kind.UNSIGNED),
    _anywhere("/search/issues", Kind.ISSUES),
    _anywhere("/search/(code|commits|repositories)|/users/[^/]+/repos", Kind.HITS),
    _anywhere("/|/user|/users/[^/]+|/meta|/rate_limit|/advisories(/[^/]+)?", Kind.PLAIN),
    _anywhere("/user/repos|/orgs/[^/]+/(repos|members|teams(/[^/]+(/members)?)?)", Kind.PRIVATE),
    _anywhere("/gists(/[0-9a-f]+)?|/notifications", Kind.UNSIGNED),
)

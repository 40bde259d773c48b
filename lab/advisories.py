"""A stand-in for GitHub's global advisories, as a responder. A stand-in GitHub hands it `/advisories`."""

import json
import operator
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from lab.internet import Reply, Request

DATE = "2025-01-01T00:00:00Z"
MAX_URL_LENGTH, MAX_PACKAGES = 8192, 1000
ECOSYSTEMS = "rubygems npm pip maven nuget composer go rust erlang actions pub other swift".split()
_OPERATORS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall("[0-9]+", version)), 0, 0, 0][:3]


@dataclass(frozen=True)
class Advisory:
    id: str
    ecosystem: str
    package: str
    versions: str = ">= 0"
    patched: str | None = None
    severity: str = "critical"
    type: str = "reviewed"
    withdrawn: bool = False

    def affects(self, asked: str) -> bool:
        name, _, version = asked[1:].partition("@")
        bounds = (bound.split() for bound in self.versions.split(","))
        is_inside = all(_OPERATORS[sign](_numbers(version), _numbers(bound)) for sign, bound in bounds)
        return asked[0] + name == self.package and (is_inside or not version)

    def document(self) -> dict[str, object]:
        vulnerability = {
            "package": {"ecosystem": self.ecosystem, "name": self.package},
            "vulnerable_version_range": self.versions,
            "first_patched_version": self.patched,
            "vulnerable_functions": [],
        }
        empty = "cve_id repository_advisory_url description source_code_location identifiers references cvss cwes"
        return dict.fromkeys([*empty.split(), "credits", "nvd_published_at"]) | {
            "ghsa_id": self.id,
            "url": f"https://api.github.com/advisories/{self.id}",
            "html_url": f"https://github.com/advisories/{self.id}",
            "summary": f"A made-up flaw in {self.package}",
            "type": self.type,
            "severity": self.severity,
            **dict.fromkeys(("published_at", "updated_at", "github_reviewed_at"), DATE),
            "withdrawn_at": DATE if self.withdrawn else None,
            "vulnerabilities": [vulnerability],
        }


SAMPLE = (
    Advisory("GHSA-2222-2222-2222", "npm", "lab-malware", type="malware"),
    Advisory("GHSA-3333-3333-3333", "pip", "lab-flawed", "< 2.0.0", "2.0.0", "high"),
)


class Advisories:
    """Like GitHub's, it needs no token."""

    def __init__(self, advisories=SAMPLE) -> None:
        self.advisories = list(advisories)

    def __call__(self, request: Request) -> Reply:
        path, _, query = request.target.partition("?")
        asked = dict(parse_qsl(query))
        packages = asked["affects"].split(",") if "affects" in asked else []
        if path.removeprefix("/api/v3") != "/advisories":
            return Reply(status=404)
        if len(request.target) > MAX_URL_LENGTH:
            return Reply(status=414)
        if len(packages) > MAX_PACKAGES or asked.get("ecosystem", "npm") not in ECOSYSTEMS:
            return Reply(status=422)
        found = [
            each.document()
            for each in self.advisories
            if each.type == asked.get("type", "reviewed")
            and each.ecosystem == asked.get("ecosystem", each.ecosystem)
            and each.severity == asked.get("severity", each.severity)
            and (not packages or any(map(each.affects, packages)))
        ]
        start = int(asked.get("after", 0))
        end = start + min(int(asked.get("per_page", 30)), 100)
        headers = {"Content-Type": "application/json; charset=utf-8"}
        if end < len(found):
            following = f"https://{request.headers['Host']}{path}?{urlencode(asked | {'after': end})}"
            headers["Link"] = f'<{following}>; rel="next"'
        return Reply(json.dumps(found[start:end]).encode(), headers=headers)

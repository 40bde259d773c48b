"""Whose text may reach the agent. The MCP tools and `gh` share these verdicts."""

import re
from typing import Any, NamedTuple, get_args
from urllib.parse import quote

from proxy.mcp.github.api import Api
from proxy.mcp.github.rules import GitHubRules, Integrity
from proxy.mcp.github.scope import Repository, Scope
from proxy.mcp.guard import Denied, Json

NONE, UNAPPROVED, APPROVED, MERGED = range(4)
# GraphQL leaves [bot] off. Only the first three names are known to be GitHub's own without it.
GITHUBS_BOTS = {"github-actions", "dependabot", "copilot"}
GITHUBS_BOTS |= {f"{name}[bot]" for name in (*GITHUBS_BOTS, "copilot-swe-agent", "copilot-pull-request-reviewer")}
INSIDERS = {"MEMBER", "COLLABORATOR"}
CONTRIBUTORS = INSIDERS | {"CONTRIBUTOR", "FIRST_TIME_CONTRIBUTOR"}
# Only someone with write access causes these.
WRITERS_EVENTS = {"push", "schedule", "workflow_dispatch", "repository_dispatch", "release", "merge_group", "create"}

AUTHORSHIP = "author { login __typename } authorAssociation"
LABELS = "labels(first: 100) { nodes { name } }"
_DISCUSSION = f"""query($owner: String!, $name: String!, $number: Int!) {{
    repository(owner: $owner, name: $name) {{ discussion(number: $number) {{ {AUTHORSHIP} {LABELS} }} }} }}"""


class Authorship(NamedTuple):
    login: str  # empty for a deleted account
    association: str | None
    labels: frozenset[str]
    is_merged: bool

    @classmethod
    def of(cls, item: Json) -> "Authorship":
        """From any of the spellings of REST, GraphQL and the MCP server."""
        labels = item.get("labels") or []
        labels = labels["nodes"] if isinstance(labels, dict) else labels
        return cls(
            _login(item.get("user") or item.get("author") or item.get("Author")),
            item.get("author_association") or item.get("authorAssociation"),
            frozenset((label if isinstance(label, str) else label["name"]).lower() for label in labels),
            bool(item.get("merged") or item.get("merged_at") or (item.get("pull_request") or {}).get("merged_at")),
        )


def _login(account: Any) -> str:
    if not isinstance(account, dict):
        return account.lower() if isinstance(account, str) else ""
    login = _login(account.get("login") or account.get("Login"))
    return f"{login}[bot]" if account.get("__typename") == "Bot" else login


class Judge:
    def __init__(self, rules: GitHubRules, api: Api) -> None:
        self.rules, self.api, self.scope = rules, api, Scope(rules, api)
        self.minimum = get_args(Integrity).index(rules.min_integrity)
        self.trusts_everyone = self.minimum == NONE and not rules.blocked_users
        self.minds_labels = bool(rules.approval_labels or rules.refusal_labels)
        self._trusted = GITHUBS_BOTS | set(rules.trusted_users)
        self._blocked = {login.removesuffix("[bot]") for login in rules.blocked_users}

    def refusal(self, what: str) -> Denied:
        return Denied(
            f"{what} is withheld: its author is blocked, or it does not meet min-integrity: {self.rules.min_integrity}",
            "the workflow's author can change min-integrity, trusted-users or approval-labels in tools.github",
        )

    def blocks(self, account: Any) -> bool:
        return _login(account).removesuffix("[bot]") in self._blocked

    async def trusts(self, repository: Repository, by: Authorship) -> bool:
        if self.blocks(by.login):
            return False
        if self.minimum == NONE or not by.labels.isdisjoint(self.rules.refusal_labels):
            return self.minimum == NONE
        if by.is_merged or self.minimum == MERGED:
            return by.is_merged
        if (
            repository.is_private
            or by.login in self._trusted
            or not by.labels.isdisjoint(self.rules.approval_labels)
            or by.login == repository.name.partition("/")[0]
            or by.association == "OWNER"
            or (self.minimum == UNAPPROVED and by.association in CONTRIBUTORS)
        ):
            return True
        # The association is the last resort: a member may only read, and a hidden member shows as NONE.
        can_write = await self.api.remember(self._learn_write_access, repository.name, by.login)
        return by.association in INSIDERS if can_write is None else can_write

    async def lacks_facts(self, repository: Repository, by: Authorship) -> bool:
        """Whether what the MCP server trimmed from an item, an association or a [bot], could change its verdict."""
        if not by.login:
            return True
        if by.association or self.minimum == MERGED or await self.trusts(repository, by):
            return False
        return (
            self.minimum == UNAPPROVED
            or f"{by.login}[bot]" in self._trusted
            or await self.api.remember(self._learn_write_access, repository.name, by.login) is None
        )

    async def trusts_review_comment(self, repository: Repository, number: int) -> bool:
        by = await self.api.remember(self._learn_review_comment, repository.name, number)
        return by is not None and await self.trusts(repository, by)

    async def trusts_number(self, repository: Repository, number: int, is_discussion: bool = False) -> bool:
        """An issue, a pull request or a discussion."""
        if self._trusts_all_in(repository) and not self.rules.refusal_labels:
            return True
        learn = self._learn_discussion if is_discussion else self._learn_issue
        by = await self.api.remember(learn, repository.name, number)
        return by is not None and await self.trusts(repository, by)

    async def trusts_ref(self, repository: Repository, ref: str) -> bool:
        """A repository also serves its forks' commits. A commit's author can be forged, so its place decides."""
        if pull := re.fullmatch(r"(?:refs/)?pull/([0-9]{1,10})/(?:head|merge)", ref):
            return await self.trusts_number(repository, int(pull[1]))
        if ":" in ref:  # OWNER:BRANCH, in a fork
            return self.minimum == NONE and not self.scope.is_narrowed
        branch = re.sub("^(refs/)?heads/", "", ref)
        if branch == "main" and self.minimum < MERGED:  # if there is none, the MCP server reads the default branch
            return True
        if branch in ("", "HEAD", repository.default_branch) or self.minimum == NONE or self._trusts_all_in(repository):
            return True
        return await self.api.remember(self._learn_ref, repository, ref)

    async def trusts_run(self, repository: Repository, run: Json) -> bool:
        if self._trusts_all_in(repository) or run["event"] in WRITERS_EVENTS:
            return True
        # Whoever set off another kind of run, its title and its log may quote a stranger's issue.
        if not run["event"].startswith("pull_request"):
            return False
        if not await self.trusts(repository, Authorship.of({"user": run.get("actor")})):
            return False
        if "head_repository" not in run:  # the MCP server trims it
            return await self.trusts_work(repository, "runs", int(run["id"]))
        # Anyone can open a pull request between the repository's own branches, and the run bears its title.
        for pull in run.get("pull_requests") or ():
            is_to_here = pull["base"]["repo"]["url"].lower().endswith(f"/repos/{repository.name}")
            if is_to_here and not await self.trusts_number(repository, pull["number"]):
                return False
        is_own = (run["head_repository"] or {}).get("full_name", "").lower() == repository.name
        return is_own or await self.trusts_ref(repository, run["head_sha"])

    async def trusts_work(self, repository: Repository, kind: str, number: int) -> bool:
        """One of `runs` or of `jobs`."""
        return self._trusts_all_in(repository) or await self.api.remember(self._learn_work, repository, kind, number)

    def _trusts_all_in(self, repository: Repository) -> bool:
        return not self._blocked and self.minimum <= (APPROVED if repository.is_private else NONE)

    async def _learn_write_access(self, name: str, login: str) -> bool | None:
        """None if the API has neither way to tell."""
        if not re.fullmatch(r"[\w-]{1,100}(\[bot\])?", login, re.ASCII):
            return False
        if found := await self.api.find(f"/repos/{name}/collaborators/{quote(login)}/permission"):
            return found["permission"] in ("admin", "maintain", "write")
        # The token may not ask, as in someone else's repository. Pushes and merges are public.
        recent = f"/repos/{name}/activity?actor={quote(login)}&time_period=month&per_page=1"
        pushes, status = await self.api.find_with_status(recent)
        return None if status == 404 else any(_login(each["actor"]) == login for each in pushes or ())

    async def _learn_issue(self, name: str, number: int) -> Authorship | None:
        # A token may be allowed pull requests and no issues.
        find, here = self.api.find, f"/repos/{name}"
        found = await find(f"{here}/issues/{number}") or await find(f"{here}/pulls/{number}")
        is_here = found and found.get("repository_url", here).lower().endswith(here)  # and was not transferred
        return Authorship.of(found) if is_here else None

    async def _learn_review_comment(self, name: str, number: int) -> Authorship | None:
        found = await self.api.find(f"/repos/{name}/pulls/comments/{number}")
        return Authorship.of(found) if found else None

    async def _learn_discussion(self, name: str, number: int) -> Authorship | None:
        owner, _, rest = name.partition("/")
        data = await self.api.find_in_graph(_DISCUSSION, {"owner": owner, "name": rest, "number": number})
        found = (data.get("repository") or {}).get("discussion")
        return Authorship.of(found) if found else None

    async def _learn_ref(self, repository: Repository, ref: str) -> bool:
        base, takes_branches = f"/repos/{repository.name}", self.minimum < MERGED
        is_sha = re.fullmatch("[0-9a-fA-F]{4,64}", ref)
        if takes_branches and not is_sha:
            short = ref.removeprefix("refs/")
            for name in [short] if short.startswith(("heads/", "tags/")) else [f"heads/{ref}", f"tags/{ref}"]:
                if await self.api.find(f"{base}/git/ref/{quote(name)}"):
                    return True
        gap = await self.api.find(f"{base}/compare/{quote(repository.default_branch)}...{quote(ref)}?per_page=1")
        if not gap or gap["status"] in ("identical", "behind"):
            return bool(gap)
        if not is_sha:
            return False
        if takes_branches and await self.api.find(f"{base}/commits/{ref}/branches-where-head"):
            return True
        for pull in await self.api.find(f"{base}/commits/{ref}/pulls") or []:
            is_to_here = pull["base"]["repo"]["full_name"].lower() == repository.name
            if is_to_here and await self.trusts(repository, Authorship.of(pull)):
                return True
        return False

    async def _learn_work(self, repository: Repository, kind: str, number: int) -> bool:
        if not (found := await self.api.find(f"/repos/{repository.name}/actions/{kind}/{number}")):
            return False
        if kind == "jobs":
            return await self.trusts_work(repository, "runs", found["run_id"])
        return await self.trusts_run(repository, {"head_repository": None} | found)

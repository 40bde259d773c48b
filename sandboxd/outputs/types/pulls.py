"""Pull requests and their reviews. Nothing here approves, merges or marks one ready."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandboxd.outputs.declaration import (
    TARGET_OPTIONS,
    Argument,
    Names,
    Option,
    OutputType,
    body,
    choice,
    flag,
    line,
    names,
    text,
)
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.types import parts
from sandboxd.outputs.types.parts import among, one_of, or_option

Protection = Literal["request_review", "request-review", "blocked", "fallback-to-issue", "allowed"]
PatchKilobytes = Annotated[int, Meta(ge=1, le=10240)]
PatchFiles = Annotated[int, Meta(ge=1, le=10_000)]


class ProtectedFiles(Struct, frozen=True, forbid_unknown_fields=True):
    policy: Protection = "blocked"
    exclude: Names = []


_EVENTS = "COMMENT REQUEST_CHANGES APPROVE"
_ON_A_PULL_REQUEST = {"target": "pull_request_number", "subjects": ("pull_request",)}
_COMMITS = {
    "max-patch-size": Option(PatchKilobytes | None, None, "In KB, in place of the top-level key"),
    "max-patch-files": Option(PatchFiles | None, None, "In place of the top-level key"),
    "if-no-changes": Option(Literal["warn", "error", "ignore"], "warn", "What a proposal with no change is"),
    "excluded-files": names("Patterns whose changes are left out", []),
    "allowed-files": names("Patterns that every changed path must match"),
    "protected-files": Option(
        Protection | ProtectedFiles, "blocked", "`blocked`, `fallback-to-issue`, `request-review` or `allowed`"
    ),
}


def _as_the_author_says(item: Item) -> None:
    fields, options = item.fields, item.options
    if fields.get("draft", options.draft) != options.draft:
        item.notes.append(f"draft is {str(options.draft).lower()}, as the policy says")
    fields["draft"] = options.draft
    if options.auto_merge:
        item.notes.append("auto-merge stays off: a person merges")
    if (patterns := options.allowed_branches) is not None:
        branch = fields.get("branch", "")
        if not (parts.matches(branch, patterns) or parts.matches((options.branch_prefix or "") + branch, patterns)):
            raise Rejected(f"branch: give one whose name matches {' or '.join(patterns) or 'the policy'}")
    if "base" in fields and fields["base"] != options.base_branch:
        if not options.allowed_base_branches:
            raise Rejected("base: the policy chooses the base branch; leave base out")
        among("base", "allowed-base-branches")(item)
    elif options.base_branch:
        fields["base"] = options.base_branch


def _never_approves(item: Item) -> None:
    if item.fields.setdefault("event", "COMMENT") == "APPROVE":
        item.fields["event"] = "COMMENT"
        item.notes.append("APPROVE became COMMENT: only a person approves")
    if item.fields["event"] == "REQUEST_CHANGES":
        one_of("body")(item)
    if item.fields["event"] != "COMMENT" or not parts.matches("APPROVE", item.options.allowed_events or []):
        among("event", "allowed-events")(item)


def _lines_in_order(item: Item) -> None:
    if item.fields.get("start_line", 0) > item.fields["line"]:
        raise Rejected("start_line must not be after line")


TYPES = [
    OutputType(
        "create_pull_request",
        "Propose a pull request. First commit the changes on a branch, with git. Do not push.",
        {
            "title": line("Its title.", required=True),
            "body": body("Its description."),
            "branch": Argument("exact", "The local branch that has the commits. Default: HEAD.", pattern=parts.BRANCH),
            "base": Argument("exact", "The branch to merge into, if not the usual one.", pattern=parts.BRANCH),
            "labels": parts.labels(),
            "draft": Argument("boolean", "The policy decides this."),
        },
        parts.NEW_THING
        | _COMMITS
        | {
            "reviewers": names("Asked to review each: logins, ORG/TEAM or `copilot`", []),
            "assignees": names("Assigned to each", []),
            "draft": flag(True, "Whatever the agent asks"),
            "auto-merge": flag(False, "It warns, and stays off"),
            "base-branch": text("Default: the repository's default branch"),
            "allowed-base-branches": names("Others that the agent may choose", []),
            "allowed-branches": names("Patterns for the name that the agent gives its branch. Default: any"),
            "branch-prefix": Option(
                Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,40}(/[A-Za-z0-9_-]{1,40})*[/-]$")],
                "sandboxd/",
                "Of new branches",
            ),
            "preserve-branch-name": flag(False, "Add no suffix. A branch that exists is then a failure"),
            "fallback-as-issue": flag(
                True, "Open an issue that links the branch, if the pull request cannot be opened"
            ),
        },
        "contents pull-requests issues",
        creates=True,
        carries="commits",
        checks=(parts.dress, _as_the_author_says),
    ),
    OutputType(
        "push_to_pull_request_branch",
        "Propose commits for a pull request's branch. First commit them on top of its head, with git. Do not push.",
        {
            "message": body("What the commits do."),
            "branch": Argument("exact", "The local branch that has the commits. Default: HEAD.", pattern=parts.BRANCH),
        },
        _COMMITS,
        "contents pull-requests issues",
        carries="commits",
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "update_pull_request",
        "Change a pull request's title or description.",
        {
            "title": line("A new title.", length=256),
            "body": body("Text for its description.", required=False),
            "operation": parts.OPERATION,
        },
        {name: parts.switch(f"its {name}") for name in ("title", "body")},
        "pull-requests",
        checks=(one_of("title", "body"), parts.switched("title", "body")),
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "close_pull_request",
        "Close a pull request without merging it.",
        {"body": body("A comment that says why.")},
        permissions="pull-requests",
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "create_pull_request_review_comment",
        "Comment on a line of a pull request's diff.",
        {
            "path": Argument("exact", "The file.", required=True, length=4096),
            "line": Argument("integer", "The line, or the last of several.", required=True),
            "start_line": Argument("integer", "The first of several."),
            "side": choice("LEFT is the old text.", "LEFT RIGHT"),
            "body": body("The comment."),
        },
        {"side": Option(Literal["LEFT", "RIGHT"], "RIGHT", "If the agent gives none")},
        "pull-requests",
        max=10,
        checks=(_lines_in_order, or_option("side")),
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "submit_pull_request_review",
        "Submit a review, which carries this run's comments on lines.",
        {
            "body": body("The summary.", required=False),
            "event": choice("APPROVE becomes COMMENT.", _EVENTS),
        },
        {
            "allowed-events": names("Default: any. `APPROVE` stands for `COMMENT`", choices=_EVENTS),
            "supersede-older-reviews": flag(False, "Then dismiss this workflow's earlier requests for changes there"),
        },
        "pull-requests",
        checks=(_never_approves,),
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "reply_to_pull_request_review_comment",
        "Answer a comment on a pull request's diff.",
        {"comment_id": Argument("integer", "That comment's id.", required=True), "body": body("The answer.")},
        permissions="pull-requests",
        max=10,
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
    OutputType(
        "resolve_pull_request_review_thread",
        "Mark a thread of comments on a pull request's diff as resolved.",
        {"thread_id": Argument("exact", "Its node id, such as PRRT_kwDOA.", required=True, pattern=parts.NODE_ID)},
        TARGET_OPTIONS,  # of the thread's pull request, which only GitHub can say
        "pull-requests",
        max=10,
    ),
    OutputType(
        "add_reviewer",
        "Ask people or teams to review a pull request.",
        {
            "reviewers": Argument("list", "Logins.", pattern=parts.LOGIN),
            "team_reviewers": Argument("list", "Teams' slugs.", pattern=r"[\w.-]+"),
        },
        {"allowed-reviewers": names("Logins and teams. Default: any")},
        "pull-requests",
        max=3,
        counted=("reviewers", "team_reviewers"),
        checks=(
            one_of("reviewers", "team_reviewers"),
            among("reviewers", "allowed-reviewers"),
            among("team_reviewers", "allowed-reviewers"),
        ),
        **_ON_A_PULL_REQUEST,  # type: ignore[arg-type]
    ),
]

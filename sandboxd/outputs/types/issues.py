"""Issues, and what issues and pull requests have in common: comments, labels and assignees."""

from typing import Literal

from sandboxd.outputs.declaration import (
    TARGET_OPTIONS,
    Argument,
    Option,
    OutputType,
    body,
    choice,
    flag,
    line,
    names,
    number,
    text,
)
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.types import parts
from sandboxd.outputs.types.parts import among, one_of, or_option

_HIDING = "SPAM ABUSE OFF_TOPIC OUTDATED RESOLVED LOW_QUALITY"
_BOTH = "issues pull-requests"


def _one_subject(item: Item) -> None:
    if "pull_number" in item.fields:
        if "issue_number" in item.fields:
            raise Rejected("give issue_number or pull_number, not both")
        item.fields["issue_number"] = item.fields.pop("pull_number")
    agents = item.options.allowed or [item.options.name]
    if not parts.matches(str(item.fields.setdefault("agent", item.options.name)), agents):
        raise Rejected(f"agent: choose from {', '.join(agents)}")


def _as_list(item: Item) -> None:
    if "assignee" in item.fields:
        item.fields["assignees"] = [*item.fields.get("assignees", ()), item.fields.pop("assignee")]
    item.fields["assignees"] = [*dict.fromkeys(login.removeprefix("@") for login in item.fields["assignees"])]


def _two_issues(item: Item) -> None:
    if item.fields["parent_issue_number"] == item.fields["sub_issue_number"]:
        raise Rejected("an issue cannot be its own parent")


def _named_if_required(item: Item) -> None:
    if item.options.require_temporary_id and "temporary_id" not in item.fields:
        raise Rejected("temporary_id is required")


def _spam_by_default(item: Item) -> None:
    item.fields.setdefault("reason", (item.options.allowed_reasons or ["SPAM"])[0].upper())


_EITHER = {scope: flag(True, f"Whether a workflow's job gets `{scope}: write` for it") for scope in _BOTH.split()}

TYPES = [
    OutputType(
        "add_comment",
        "Comment on an issue, a pull request or a discussion.",
        {
            "body": body("The comment."),
            "reply_to_id": Argument(
                "exact", "In a discussion, the node id of the comment to answer.", pattern=parts.NODE_ID
            ),
        },
        {
            **_EITHER,
            "hide-older-comments": flag(False, "Hide this workflow's earlier comments there"),
            "allowed-reasons": names(
                "Reasons for that hiding; the first is used. Default: `outdated`", choices=_HIDING
            ),
            "discussions": Option(
                bool | None,
                None,
                "On any discussion, or on none. Default: only on the run's own. Needs `discussions: write`",
            ),
        },
        _BOTH,
        target="item_number",
        subjects=("issue", "pull_request", "discussion"),
        creates=True,
    ),
    OutputType(
        "create_issue",
        "Open an issue.",
        {
            "title": line("Its title.", required=True),
            "body": body("Its text."),
            "labels": parts.labels(),
            "parent": number("The number or temporary id of the issue that it is part of."),
        },
        parts.NEW_THING
        | {
            "assignees": names("Assigned to each. `copilot` is GitHub's coding agent", []),
            "group": flag(False, "Make each a sub-issue of one issue for the workflow"),
            "group-by-day": flag(False, "Comment on the workflow's open issue of the same UTC day, if there is one"),
            "close-older-issues": flag(False, "Close up to 10 of the workflow's earlier issues"),
            "deduplicate-by-title": flag(False, "Open none if an open issue has its title"),
            "require-temporary-id": flag(False, "Refuse one with no `temporary_id`"),
        },
        "issues",
        creates=True,
        checks=(parts.dress, _named_if_required),
    ),
    OutputType(
        "update_issue",
        "Change an issue.",
        {
            "status": choice("Its state.", "open closed"),
            "title": line("A new title."),
            "body": body("Text for its description.", required=False),
            "operation": parts.OPERATION,
            "labels": parts.labels(),
            "assignees": parts.logins("Logins."),
            "milestone": Argument("integer", "A milestone's number."),
        },
        {name: parts.switch(f"its {name}") for name in ("status", "title", "body", "labels", "assignees", "milestone")},
        "issues",
        target="issue_number",
        subjects=("issue",),
        checks=(
            one_of("status", "title", "body", "labels", "assignees", "milestone"),
            parts.switched("status", "title", "body", "labels", "assignees", "milestone"),
        ),
    ),
    OutputType(
        "close_issue",
        "Close an issue.",
        {
            "body": body("A comment that says why.", required=False),
            "state_reason": choice("Why.", "completed not_planned duplicate"),
            "duplicate_of": number("The issue that it repeats."),
        },
        {
            "state-reason": Option(
                Literal["completed", "not_planned", "duplicate"], "completed", "If the agent gives none"
            )
        },
        "issues",
        target="issue_number",
        subjects=("issue",),
        checks=(or_option("state_reason"),),
    ),
    *(
        OutputType(
            name,
            description,
            {"labels": parts.labels(required=True)},
            parts.CHOICE_OF_NAMES | _EITHER,
            _BOTH,
            max=5,
            counted=("labels",),
            target="item_number",
            subjects=("issue", "pull_request"),
            checks=(among("labels"),),
        )
        for name, description in (
            ("add_labels", "Add labels to an issue or a pull request."),
            ("remove_labels", "Remove labels from an issue or a pull request."),
        )
    ),
    OutputType(
        "hide_comment",
        "Hide a comment.",
        {
            "comment_id": Argument("exact", "Its node id, such as IC_kwDOA.", required=True, pattern=parts.NODE_ID),
            "reason": choice("Why.", _HIDING),
        },
        TARGET_OPTIONS  # of what the comment is under, which only GitHub can say
        | {
            "allowed-reasons": names("Default: any", choices=_HIDING),
            "discussions": flag(False, "Also those in discussions"),
        },
        _BOTH,
        max=5,
        checks=(_spam_by_default, among("reason", "allowed-reasons")),
    ),
    OutputType(
        "set_issue_type",
        "Set an issue's type.",
        {"issue_type": Argument("exact", "The type's name, such as Bug.", required=True, length=128)},
        {"allowed": parts.CHOICE_OF_NAMES["allowed"]},
        "issues",
        max=5,
        target="issue_number",
        subjects=("issue",),
        checks=(among("issue_type"),),
    ),
    OutputType(
        "link_sub_issue",
        "Make one issue part of another.",
        {
            "parent_issue_number": number("The parent's number or temporary id.", required=True),
            "sub_issue_number": number("The part's number or temporary id.", required=True),
        },
        {
            **{
                f"{end}-required-labels": names(f"The {end} issue must have all of these", [])
                for end in ("parent", "sub")
            },
            **{f"{end}-title-prefix": text(f"The {end} issue's title must begin so") for end in ("parent", "sub")},
        },
        "issues",
        max=5,
        checks=(_two_issues,),
    ),
    OutputType(
        "assign_to_user",
        "Assign people to an issue or a pull request.",
        {"assignees": parts.logins("Logins."), "assignee": Argument("exact", "One login.", pattern=f"@?{parts.LOGIN}")},
        parts.CHOICE_OF_NAMES,
        _BOTH,
        target="issue_number",
        subjects=("issue", "pull_request"),
        checks=(one_of("assignees", "assignee"), _as_list, among("assignees")),
    ),
    OutputType(
        "assign_to_agent",
        "Assign a coding agent to an issue or a pull request.",
        {
            "pull_number": number("In place of issue_number."),
            "agent": Argument("exact", "Its name.", pattern=parts.LOGIN),
        },
        {
            "name": text("The agent, if none is named", "copilot"),
            "allowed": names("Default: only `name`"),
            "ignore-if-error": flag(False, "A failure to assign does not fail the step"),
        },
        "issues",
        target="issue_number",
        subjects=("issue", "pull_request"),
        checks=(_one_subject,),
    ),
]

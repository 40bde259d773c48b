"""Discussions, releases, assets, alerts and workflows."""

import hashlib
import os
import re
from typing import Annotated

from msgspec import Meta

from sandboxd.outputs.context import Context
from sandboxd.outputs.declaration import Argument, Names, Option, OutputType, body, choice, flag, line, names, text
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.types import parts

MAX_INPUTS = 25  # GitHub's limit for a dispatch


def _in_the_authors_category(item: Item) -> None:
    if category := item.options.category:
        item.fields["category"] = category


def _an_allowed_file(item: Item) -> None:
    """It is named by its content, so it replaces nothing."""
    assert item.content is not None
    options, ending = item.options, os.path.splitext(item.fields["path"])[1].lower()
    if ending not in [f".{each.lower().removeprefix('.')}" for each in options.allowed_exts]:
        raise Rejected(f"path: the name must end in one of {', '.join(options.allowed_exts)}")
    if len(item.content) > options.max_size << 10:
        raise Rejected(f"path: the file is over {options.max_size:,} KB")
    item.fields["name"] = hashlib.sha256(item.content).hexdigest() + ending


def asset_branch(item: Item, context: Context) -> str:
    return str(item.options.branch or f"assets/{re.sub('[^A-Za-z0-9_-]+', '-', context.workflow_id)}")


def asset_url(item: Item, context: Context) -> str:
    place = f"{item.fields.get('repo')}/blob/{asset_branch(item, context)}/{item.fields['name']}"
    return f"{context.server_url}/{place}?raw=true"


def _a_listed_workflow(item: Item) -> None:
    if item.fields["workflow_name"] not in item.options.workflows:
        raise Rejected(f"workflow_name: choose from {', '.join(item.options.workflows)}")
    if len(item.fields.get("inputs", ())) > MAX_INPUTS:
        raise Rejected(f"inputs: give at most {MAX_INPUTS}")


def _inside_the_repository(item: Item) -> None:
    if {"", ".."} & {*item.fields["file"].split("/")}:
        raise Rejected("file: give its path from the repository's top")


TYPES = [
    OutputType(
        "create_discussion",
        "Start a discussion.",
        {
            "title": line("Its title.", required=True),
            "body": body("Its text."),
            "category": Argument("exact", "Its category, unless the policy sets one.", length=128),
            "labels": parts.labels(),
        },
        parts.NEW_THING
        | {
            "category": text("A name, slug or id. Default: the agent's choice, or else the first"),
            "close-older-discussions": flag(False, "Close up to 10 of the workflow's earlier discussions"),
            "fallback-to-issue": flag(True, "Open an issue if the repository has no discussions"),
        },
        "discussions issues",
        creates=True,
        checks=(parts.dress, _in_the_authors_category),
    ),
    OutputType(
        "close_discussion",
        "Close a discussion.",
        {
            "body": body("A comment that says why.", required=False),
            "reason": choice("Why.", "RESOLVED DUPLICATE OUTDATED ANSWERED"),
        },
        {"required-category": text("The discussion must be in this one")},
        "discussions",
        target="discussion_number",
        subjects=("discussion",),
    ),
    OutputType(
        "update_release",
        "Change a release's notes.",
        {
            "tag": Argument("exact", "Its tag. Default: the release of this run.", pattern=parts.BRANCH),
            "operation": choice("How the text joins what is there.", "replace append prepend", required=True),
            "body": body("The text."),
        },
        permissions="contents",
    ),
    OutputType(
        "upload_asset",
        "Publish a file, such as a screenshot. The answer has the URL at which it will be.",
        {"path": Argument("exact", "The file.", required=True, length=4096)},
        {
            "branch": Option(
                Annotated[str, Meta(pattern=r"^assets/[A-Za-z0-9_/-]{1,100}$")] | None,
                None,
                "Default: `assets/WORKFLOW`",
            ),
            "max-size": Option(Annotated[int, Meta(ge=1, le=10240)], 10240, "In KB"),
            "allowed-exts": names("Endings of names", [".png", ".jpg", ".jpeg"]),
        },
        "contents",
        max=10,
        carries="file",
        checks=(_an_allowed_file,),
    ),
    OutputType(
        "create_code_scanning_alert",
        "Report a finding in the code, as a code scanning alert.",
        {
            "file": Argument("exact", "Its path in the repository.", required=True, length=512),
            "line": Argument("integer", "The line.", required=True),
            "column": Argument("integer", "The column."),
            "severity": choice("How bad it is.", "error warning info note", required=True),
            "message": body("The finding.", length=2048),
            "ruleIdSuffix": Argument("exact", "A name for this kind of finding.", length=128, pattern=r"[\w-]+"),
        },
        {"driver": text("The tool's name in the alerts. Default: the workflow's")},
        "security-events",
        max=40,
        checks=(_inside_the_repository,),
    ),
    OutputType(
        "dispatch_workflow",
        "Start another workflow, on the default branch.",
        {
            "workflow_name": Argument("exact", "Its name.", required=True, pattern=r"[\w.-]+"),
            "inputs": Argument("object", "Its inputs."),
        },
        {
            "workflows": Option(
                Names, [], "Those that may be started, by their files' names. Required", is_required=True
            )
        },
        "actions statuses",
        checks=(_a_listed_workflow,),
    ),
]

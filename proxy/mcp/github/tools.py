"""The tools of GitHub's MCP server that sandboxd understands. All of them read, and no other is offered."""

from typing import NamedTuple

from proxy.mcp.github.reading import Kind


class Tool(NamedTuple):
    kind: Kind
    place: str = "repository"  # or "search" or "anywhere"
    subjects: tuple[tuple[str, str], ...] = ()  # an argument, and what it names


def _each(names: str, tool: Tool, prefix: str = "") -> dict[str, Tool]:
    return {prefix + name: tool for name in names.split()}


_REF = (("ref", "ref"), ("sha", "ref"), ("tree_sha", "ref"))
_PULL = (("pullNumber", "pull"),)
_RUN = (("resource_id", "run"),)

# A tool that has a `method` is listed as TOOL.METHOD.
TOOLS = {
    **_each("get_file_contents get_repository_tree", Tool(Kind.FILES, subjects=_REF)),
    **_each("get_commit list_commits get_file_blame list_code_scanning_alerts", Tool(Kind.PLAIN, subjects=_REF)),
    **_each(
        "list_branches list_tags get_tag list_releases get_latest_release get_release_by_tag get_label list_label "
        "list_discussion_categories issue_read.get_labels get_code_scanning_alert "
        "get_dependabot_alert list_dependabot_alerts get_code_quality_finding actions_list.list_workflows "
        "actions_get.get_workflow actions_get.get_workflow_run_usage",
        Tool(Kind.PLAIN),
    ),
    **_each(
        "list_issues list_pull_requests issue_read.get issue_read.get_sub_issues issue_read.get_parent "
        "pull_request_read.get issue_dependency_read.get_blocked_by issue_dependency_read.get_blocking",
        Tool(Kind.ISSUES),
    ),
    **_each("issue_read.get_comments pull_request_read.get_comments", Tool(Kind.COMMENTS)),
    **_each("get_diff get_files", Tool(Kind.FILES, subjects=_PULL), "pull_request_read."),
    **_each("get_commits get_status get_check_runs", Tool(Kind.PLAIN, subjects=_PULL), "pull_request_read."),
    **_each("get_reviews get_review_comments", Tool(Kind.COMMENTS, subjects=_PULL), "pull_request_read."),
    **_each("list_discussions get_discussion", Tool(Kind.DISCUSSIONS)),
    "get_discussion_comments": Tool(Kind.DISCUSSION_COMMENTS),
    **_each("actions_list.list_workflow_runs actions_get.get_workflow_run", Tool(Kind.RUNS)),
    **_each(
        "actions_list.list_workflow_jobs actions_list.list_workflow_run_artifacts "
        "actions_get.get_workflow_run_logs_url",
        Tool(Kind.PLAIN, subjects=_RUN),
    ),
    "actions_get.get_workflow_job": Tool(Kind.PLAIN, subjects=(("resource_id", "job"),)),
    "get_job_logs": Tool(Kind.FILES, subjects=(("run_id", "run"), ("job_id", "job"))),
    **_each("get_secret_scanning_alert list_secret_scanning_alerts list_repository_collaborators", Tool(Kind.PRIVATE)),
    "list_repository_security_advisories": Tool(Kind.UNSIGNED),
    **_each("search_issues search_pull_requests", Tool(Kind.ISSUES, "search")),
    **_each("search_code search_commits search_repositories", Tool(Kind.HITS, "search")),
    "list_starred_repositories": Tool(Kind.HITS, "anywhere"),
    **_each(
        "get_me search_users search_orgs get_global_security_advisory list_global_security_advisories",
        Tool(Kind.PLAIN, "anywhere"),
    ),
    **_each("get_teams get_team_members list_issue_types list_issue_fields", Tool(Kind.PRIVATE, "anywhere")),
    **_each(
        "get_gist list_gists list_notifications get_notification_details projects_get projects_list "
        "list_org_repository_security_advisories",
        Tool(Kind.UNSIGNED, "anywhere"),
    ),
}
NAMES = {name.partition(".")[0] for name in TOOLS}

# Spelled exactly: the server matches some without regard to case, and would read an `Owner` that was never judged.
ARGUMENTS = set(
    """affects affiliation after alertNumber author base before category cveId cwes detail direction discussionNumber
    ecosystem end_line failed_only field_filters field_id field_names fields filter findingNumber ghsaId gist_id head
    includeReplies isWithdrawn issue_number item_id job_id labels method minimal_output modified name notificationID
    order orderBy org owner owner_type page path path_filter perPage per_page project_number published pullNumber query
    recursive ref repo resolution resource_id return_content run_id secret_type severity sha since sort start_line state
    status_update_id tag tail_lines team_slug tool_name tree_sha type until updated user username view_id
    workflow_jobs_filter workflow_runs_filter""".split()
)

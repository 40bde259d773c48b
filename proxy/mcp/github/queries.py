"""Writes a GraphQL query anew, so that each object in the reply says what it is and who wrote it.

Only the fields in these tables may lead to other objects. Each selection gains `sandboxd_ROLE: __typename`, and what
must be judged gains the fields to judge it by. The reply is then read without the query, so no alias or fragment
changes the verdict.
"""

import json
from collections.abc import Iterator

import graphql
from graphql import FieldNode, FragmentDefinitionNode, FragmentSpreadNode, InlineFragmentNode, SelectionSetNode

from proxy.mcp.github.judge import LABELS, Judge
from proxy.mcp.github.searches import confine
from proxy.mcp.guard import Denied, Json

MAX_TOKENS = 20_000
MAX_SELECTIONS = 5000  # with fragments written out
MAX_DEPTH = 40
MARK = "sandboxd_"
VERBATIM = ("path", "diffHunk")


def _roles(**fields: str) -> dict[str, str]:
    return {name: role for role, names in fields.items() for name in names.split()}


# asked: judged, and the query fails without it. item, remark: judged, and left out. plain: as good as its parent.
# private: shown only if every repository may be read. open: holds nothing of anyone's. A role and "s": a connection.
_ROOT = _roles(
    asked="repository node",
    items="search",
    account="viewer user organization repositoryOwner",
    open="__type __schema rateLimit",
)
_CONTENT = _roles(
    asked="issue pullRequest issueOrPullRequest discussion",
    item="repository parent templateRepository headRepository baseRepository",
    items="issues pullRequests discussions subIssues blockedBy blocking closingIssuesReferences "
    "closedByPullRequestsReferences associatedPullRequests",
    remark="answer replyTo pullRequestReview",
    remarks="comments replies reviews latestReviews latestOpinionatedReviews reviewThreads",
    account="author editor owner committer mergedBy enabledBy answerChosenBy headRepositoryOwner requestedReviewer",
    accounts="assignees assignedActors authors users watchers stargazers assignableUsers mentionableUsers",
    plain="milestone label issueType category reactionGroups subIssuesSummary issueDependenciesSummary commit "
    "mergeCommit potentialMergeCommit autoMergeRequest statusCheckRollup checkSuite workflowRun workflow baseRef "
    "defaultBranchRef target branchProtectionRule release latestRelease licenseInfo codeOfConduct contactLinks "
    "fundingLinks primaryLanguage topic issueTemplates pullRequestTemplates project column fieldValueByName",
    plains="labels milestones commits history files contexts reviewRequests releases releaseAssets languages "
    "repositoryTopics discussionCategories reactions",
    privates="projectCards projectItems projects projectsV2",
    open="checkRunCountsByState statusContextCountsByState",
)
_ACCOUNT = _roles(account="user organization", asked="repository", items="repositories")
_ACCOUNT_FACTS = set("__typename id databaseId login name email date slug url avatarUrl".split())
_NEVER = {"tempCloneToken", "displayTitle"}  # a credential, and a title that may be a stranger's

_HOME = f"{MARK}home: repository {{ nameWithOwner }}"
_PULL = f"{MARK}pull: pullRequest {{ number }}"
_PROBES = {
    "Repository": f"{MARK}name: nameWithOwner {MARK}visibility: visibility",
    "RepositoryNode": _HOME,
    "Comment": f"{MARK}author: author {{ login __typename }} {MARK}authorAssociation: authorAssociation",
    "PullRequest": f"{MARK}merged: merged",
    "PullRequestReview": _PULL,
    "PullRequestReviewComment": _PULL,
    "PullRequestReviewThread": f"{_HOME} {_PULL}",
    "DiscussionComment": f"{MARK}discussion: discussion {{ repository {{ nameWithOwner }} }}",
}
_PROBE = " ".join(f"... on {kind} {{ {fields} }}" for kind, fields in _PROBES.items())


class Query:
    def __init__(self, judge: Judge, source: str, variables: Json, operation_name: str | None) -> None:
        try:
            definitions = graphql.parse(source, no_location=True, max_tokens=MAX_TOKENS).definitions
        except (graphql.GraphQLError, RecursionError) as error:
            raise Denied(f"the query cannot be read: {getattr(error, 'message', 'it is too deep')[:200]}") from None
        operations = [each for each in definitions if isinstance(each, graphql.OperationDefinitionNode)]
        if any(each.operation != graphql.OperationType.QUERY for each in operations):
            raise Denied("gh may only read here", "writes go through safe-outputs")
        if len(operations) > 1:
            operations = [each for each in operations if each.name and each.name.value == operation_name]
        if len(operations) != 1:
            raise Denied("a request holds one query, or names one with operationName")
        self._judge, self._operation, self._selections = judge, operations[0], 0
        self._fragments = {each.name.value: each for each in definitions if isinstance(each, FragmentDefinitionNode)}
        self._declared = {each.variable.name.value: each for each in self._operation.variable_definitions or ()}
        defaults = {name: each.default_value for name, each in self._declared.items() if each.default_value}
        self._values = {name: graphql.value_from_ast_untyped(value) for name, value in defaults.items()} | variables
        self.name = self._operation.name.value if self._operation.name else ""
        self.variables: Json = {}  # those still in use, since GitHub refuses any other
        self._used: set[str] = set()

    async def rewritten(self) -> str:
        body = await self._selection(self._operation.selection_set, "root", 0)
        self.variables = {name: value for name, value in self._values.items() if name in self._used}
        declared = ", ".join(graphql.print_ast(each) for name, each in self._declared.items() if name in self._used)
        return f"query {self.name}{f'({declared})' if declared else ''} {body}"

    async def _selection(self, selection: SelectionSetNode, role: str, depth: int) -> str:
        added = f"{MARK}{role}: __typename"
        if role in ("asked", "item", "remark"):
            # GitHub prices a query by the nodes that it could return, and no comment has labels.
            labels = f"... on Labelable {{ {MARK}labels: {LABELS} }}" * (self._judge.minds_labels and role != "remark")
            added += f" ... on Node {{ {_PROBE} {labels} }}"
        return f"{{ {await self._members(selection, role, depth)} {added} }}"

    async def _members(self, selection: SelectionSetNode, role: str, depth: int) -> str:
        self._selections += len(selection.selections)
        if self._selections > MAX_SELECTIONS or depth > MAX_DEPTH:
            raise Denied(f"a query has at most {MAX_SELECTIONS} fields, {MAX_DEPTH} deep")
        members = []
        for each in selection.selections:
            if isinstance(each, FieldNode):
                members.append(await self._field(each, role, depth))
                continue
            fragment = self._fragments.get(each.name.value) if isinstance(each, FragmentSpreadNode) else each
            if not isinstance(fragment, FragmentDefinitionNode | InlineFragmentNode):
                raise Denied("the query uses a fragment that it does not define")
            condition = f"on {fragment.type_condition.name.value}" if fragment.type_condition else ""
            inner = await self._members(fragment.selection_set, role, depth + 1)
            members.append(f"... {condition} {self._directives(each)} {{ {inner} }}")
        return " ".join(members)

    async def _field(self, field: FieldNode, role: str, depth: int) -> str:
        name = field.name.value
        alias = field.alias.value if field.alias else name
        if alias.startswith(MARK) or (alias != name and alias in (*VERBATIM, "node")):
            raise Denied(f"the alias {alias[:80]} is reserved")
        inner = self._role_of(name, role) if field.selection_set else None
        is_known = (
            inner if field.selection_set else name not in _NEVER and (role != "account" or name in _ACCOUNT_FACTS)
        )
        if not is_known:
            raise Denied(
                f"sandboxd cannot judge the GraphQL field {name[:80]} here", "leave it out, or use the REST API"
            )
        judged = await self._judged_arguments(field) if role == "root" else {}
        arguments = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in judged.items()]
        arguments += [self._print(each) for each in field.arguments or () if each.name.value not in judged]
        text = f"{alias}: {name}" + f"({', '.join(arguments)})" * bool(arguments) + self._directives(field)
        if field.selection_set and inner:
            return f"{text} {await self._selection(field.selection_set, inner, depth + 1)}"
        return text

    def _role_of(self, name: str, parent: str) -> str | None:
        if parent == "open":
            return parent
        if parent.endswith("s"):
            return {"nodes": parent[:-1], "node": parent[:-1], "edges": parent, "pageInfo": "open"}.get(name)
        role = {"root": _ROOT, "account": _ACCOUNT}.get(parent, _CONTENT).get(name)
        if parent == "account" and role in ("asked", "items") and self._judge.scope.is_narrowed:
            raise self._judge.scope.refusal_of_private()  # even a count of them would tell
        return role

    async def _judged_arguments(self, field: FieldNode) -> dict[str, str]:
        """They are sent as literals, so GitHub reads just what was judged."""
        given = {each.name.value: each.value for each in field.arguments or ()}

        def text(name: str) -> str:
            value = graphql.value_from_ast_untyped(given[name], self._values) if name in given else None
            if not isinstance(value, str):
                raise Denied(f"{field.name.value} needs the argument {name}, as a string")
            return value

        if field.name.value == "repository":
            owner, _, name = (await self._judge.scope.admit(f"{text('owner')}/{text('name')}")).name.partition("/")
            return {"owner": owner, "name": name}
        if field.name.value == "search":
            return {"query": await confine(self._judge.scope, text("query"), is_advanced="ADVANCED" in text("type"))}
        return {}

    def _directives(self, selection: graphql.SelectionNode) -> str:
        return "".join(f" {self._print(each)}" for each in getattr(selection, "directives", None) or ())

    def _print(self, node: graphql.Node) -> str:
        self._used.update(_variables_in(node))
        return graphql.print_ast(node)


def _variables_in(node: object) -> Iterator[str]:
    if isinstance(node, graphql.VariableNode):
        yield node.name.value
    elif isinstance(node, graphql.Node | tuple | list):
        for child in (getattr(node, key) for key in node.keys) if isinstance(node, graphql.Node) else node:
            yield from _variables_in(child)

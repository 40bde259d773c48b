"""The stand-in GitHub's GraphQL API. An object is a dict; a field that takes arguments or work is a function."""

from functools import cache
from typing import Any

import graphql

from lab.github_data import DATE, SECRET, Comment, Issue, Repository, search_issues
from lab.places import CHECKOUT

Json = dict[str, Any]
SCHEMA = CHECKOUT / ".tools/github/node_modules/@octokit/graphql-schema/schema.graphql"

_COMMENTS = "Issue PullRequest Discussion IssueComment DiscussionComment PullRequestReview PullRequestReviewComment"
_INTERFACES = {
    "Comment": set(_COMMENTS.split()),
    "RepositoryNode": set(_COMMENTS.split()) - {"DiscussionComment"},
    "Labelable": {"Issue", "PullRequest", "Discussion"},
}


@cache
def published_schema() -> graphql.GraphQLSchema | None:
    """Queries are checked against it, if it is installed."""
    return graphql.build_schema(SCHEMA.read_text(), assume_valid=True) if SCHEMA.exists() else None


def execute(repositories: list[Repository], source: str, variables: Json) -> Json:
    document, errors = graphql.parse(source), []
    if schema := published_schema():
        # GitHub lets fields of different types share a name across fragments, and gh relies on that.
        rules = [rule for rule in graphql.specified_rules if rule is not graphql.OverlappingFieldsCanBeMergedRule]
        if invalid := graphql.validate(schema, document, rules):
            return {"errors": [{"message": error.message} for error in invalid]}
    operation = graphql.get_operation_ast(document)
    declared = (each for each in operation.variable_definitions or () if each.default_value)
    variables = {e.variable.name.value: graphql.value_from_ast_untyped(e.default_value) for e in declared} | variables

    def fields(selection, kind):
        for each in selection.selections:
            if isinstance(each, graphql.FieldNode):
                yield each
            elif (on := each.type_condition.name.value) in (kind, "Node") or kind in _INTERFACES.get(on, ()):
                yield from fields(each.selection_set, kind)

    def select(value, selection, path):
        if isinstance(value, list):
            return [select(each, selection, [*path, index]) for index, each in enumerate(value)]
        if value is None or not selection:
            return value
        selected = {}
        for field in fields(selection, value["__typename"]):
            key, found = (field.alias or field.name).value, value.get(field.name.value)
            given = {a.name.value: graphql.value_from_ast_untyped(a.value, variables) for a in field.arguments or ()}
            try:
                selected[key] = select(found(**given) if callable(found) else found, field.selection_set, [*path, key])
            except LookupError:
                selected[key] = None
                errors.append({"type": "NOT_FOUND", "path": [*path, key], "message": f"Could not resolve {key}"})
        return selected

    data = select(_Graph(repositories).root(), operation.selection_set, [])
    return {"data": data} | ({"errors": errors} if errors else {})


def _object(kind: str, **fields: Any) -> Json:
    return {"__typename": kind, **fields}


def _connection(nodes: list[Json], kind: str = "Connection") -> Json:
    edges = [_object("Edge", node=node) for node in nodes]
    page = _object("PageInfo", hasNextPage=False, hasPreviousPage=False)
    return _object(kind, nodes=nodes, edges=edges, pageInfo=page, totalCount=len(nodes), issueCount=len(nodes))


def _account(login: str) -> Json:
    return _object("Bot" if login.endswith("[bot]") else "User", login=login.removesuffix("[bot]"), id=f"U_{login}")


def _labels(names: list[str]) -> Json:
    return _connection([_object("Label", name=name, color="ff0000") for name in names])


class _Graph:
    def __init__(self, repositories: list[Repository]) -> None:
        self._all = repositories
        self._named = {name: each for each in repositories for name in (each.name, *each.old_names)}

    def root(self) -> Json:
        def search(query, **_):
            found = [self._issue(*each) for each in search_issues(self._all, query)]
            return _connection(found, "SearchResultItemConnection")

        owned = _connection([self._repository(each) for each in self._all])
        features = [_object("__Field", name=name) for name in ("isDraft", "stateReason", "visibility")]
        return _object(
            "Query",
            repository=lambda owner, name: self._repository(self._named[f"{owner}/{name}".lower()]),
            node=lambda id: self._nodes()[id],
            nodes=lambda ids: [self._nodes().get(each) for each in ids],
            search=search,
            viewer=_account("maya") | {"repositories": owned},
        ) | {"__type": _object("__Type", fields=features)}

    def _nodes(self) -> dict[str, Json]:
        found = [self._repository(each) for each in self._all]
        found += [self._issue(each, issue) for each in self._all for issue in each.issues + each.discussions]
        for node in found:  # it grows
            for key in ("comments", "replies", "reviews", "reviewThreads"):
                found += node[key]["nodes"] if key in node else []
        return {node["id"]: node for node in found}

    def _repository(self, repository: Repository) -> Json:
        def some(items):
            return lambda **_: _connection([self._issue(repository, each) for each in items])

        def one(items):
            return lambda number: self._issue(repository, {each.number: each for each in items}[number])

        owner, name = repository.name.split("/")
        issues = [each for each in repository.issues if not each.head]
        pulls = [each for each in repository.issues if each.head]
        return _object(
            "Repository",
            id=f"R_{repository.id}",
            name=name,
            owner=_account(owner),
            nameWithOwner=repository.name,
            description=repository.description,
            visibility=repository.visibility.upper(),
            hasIssuesEnabled=True,
            defaultBranchRef=_object("Ref", name="main"),
            labels=_labels(["bug"]),
            releases=_connection([_object("Release", name="One", tagName="v1", createdAt=DATE, publishedAt=DATE)]),
            issues=some(issues),
            issue=one(issues),
            pullRequests=some(pulls),
            pullRequest=one(pulls),
            issueOrPullRequest=one(repository.issues),
            discussions=some(repository.discussions),
            discussion=one(repository.discussions),
        )

    def _text(self, kind: str, repository: Repository, text: Issue | Comment) -> Json:
        return _object(
            kind,
            id=f"N_{text.id}",
            author=_account(text.author),
            authorAssociation=repository.association(text.author),
            body=text.body,
            createdAt=DATE,
            updatedAt=DATE,
            repository=lambda: self._repository(repository),
        )

    def _issue(self, repository: Repository, issue: Issue) -> Json:
        def itself():
            return self._issue(repository, issue)

        def remarks(kind, comments):
            shared = {"pullRequest": itself, "discussion": itself, "state": "COMMENTED", "submittedAt": DATE}
            return _connection(
                [
                    self._text(kind, repository, each) | shared | {"replies": remarks(kind, each.replies)}
                    for each in comments
                ]
            )

        def related(name, number):
            return self._issue(self._named[name], self._named[name].issue(number))

        kind = "Discussion" if issue in repository.discussions else "PullRequest" if issue.head else "Issue"
        node = self._text(kind, repository, issue) | {
            "number": issue.number,
            "title": issue.title,
            "state": "MERGED" if issue.merged else "OPEN",
            "url": f"https://github.com/{repository.name}/{'pull' if issue.head else 'issues'}/{issue.number}",
            "labels": _labels(issue.labels),
            "comments": remarks("DiscussionComment" if kind == "Discussion" else "IssueComment", issue.comments),
            "projectCards": _connection([_object("ProjectCard", project=_object("Project", name=SECRET))]),
            "parent": lambda: issue.parent and related(*issue.parent),
            "subIssues": lambda **_: _connection([related(*each) for each in issue.sub_issues]),
        }
        if not issue.head:
            return node
        check = _object("CheckRun", name="build", status="COMPLETED", conclusion="SUCCESS")
        rollup = _object("StatusCheckRollup", contexts=_connection([check]))
        commit = _object("Commit", oid=issue.head.sha, messageHeadline=issue.head.message, statusCheckRollup=rollup)
        thread = _object(
            "PullRequestReviewThread",
            id=f"T_{issue.id}",
            repository=node["repository"],
            pullRequest=itself,
            comments=remarks("PullRequestReviewComment", issue.review_comments),
        )
        return node | {
            "merged": issue.merged,
            "baseRefName": "main",
            "headRefName": "fix",
            "commits": _connection([_object("PullRequestCommit", commit=commit)]),
            "reviews": remarks("PullRequestReview", issue.reviews),
            "reviewThreads": _connection([thread]),
        }

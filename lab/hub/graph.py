"""The GraphQL API, executed against GitHub's schema. An object is a dict, and a field that takes work a function."""

import base64

import graphql

from lab.hub import published, search
from lab.hub.state import Json, Refused, Repository, World


def _connection(items: list[Json], view):
    def page(_, first, after=None, **__):
        if not 1 <= first <= 100:
            raise published.Violation("`first` must be from 1 to 100")
        end = (start := int(after or 0)) + first
        more = {"hasNextPage": end < len(items), "endCursor": str(end)}
        return {
            "nodes": [*map(view, items[start:end])],
            "pageInfo": more,
            "totalCount": len(items),
            "issueCount": len(items),
        }

    return page


def _actor(user: Json | None) -> Json | None:
    return user and user | {"__typename": user["type"]}


def _reviews(pull: Json) -> list[Json]:
    """A comment on a line that came with no review has one of its own, with no body."""
    lines, reviews = pull.get("_lines", []), pull.get("_reviews", [])
    own = {"_kind": "PullRequestReview", "body": "", "state": "COMMENTED"}
    return [
        *reviews,
        *(
            each | own | {"node_id": f"PullRequestReview_{each['id']}", "_comments": [each]}
            for each in lines
            if "pull_request_review_id" not in each
        ),
    ]


def _commits(pull: Json) -> list[Json]:
    git = pull["_repository"].git
    base = set(git.history(pull["base"]["ref"]))
    return [
        {"commit": {"oid": sha, "message": git.message(sha)}}
        for sha in git.history(pull["head"]["ref"])
        if sha not in base
    ]


class Graph:
    def __init__(self, world: World, login: str) -> None:
        self._world, self._login = world, login

    def execute(self, document: graphql.DocumentNode, variables: Json) -> Json:
        def mutation(change):
            return lambda _, input: change(input) or {}

        root = {
            "viewer": {"login": self._login},
            "node": lambda _, id: self._view(self._world.nodes[id]),
            "nodes": lambda _, ids: [self._view(self._world.nodes[each]) for each in ids],
            "repository": lambda _, owner, name, **__: self._repository(
                self._world.repositories[f"{owner}/{name}".lower()]
            ),
            "search": lambda info, query, **page: self._listed(search.threads(self._world, query))(info, **page),
            "createCommitOnBranch": mutation(self._commit),
            "createDiscussion": mutation(self._start),
            "addDiscussionComment": mutation(self._comment),
            "closeDiscussion": mutation(self._close),
            "addLabelsToLabelable": mutation(self._label),
            "removeLabelsFromLabelable": mutation(self._unlabel),
            "resolveReviewThread": mutation(lambda it: self._world.nodes[it["threadId"]].update(isResolved=True)),
            "addReaction": mutation(self._react),
            "minimizeComment": mutation(lambda it: self._world.nodes[it["subjectId"]].update(_hidden=it["classifier"])),
        }
        for kind in ("Issue", "PullRequest", "Discussion", "IssueComment", "DiscussionComment"):
            root[f"update{kind}"] = mutation(self._update)
        result = graphql.execute_sync(published.schema(), document, root, variable_values=variables)
        errors = [*map(_error, result.errors or ())]
        return {"data": result.data} | ({"errors": errors} if errors else {})

    def _listed(self, threads: list[Json]):
        def listed(info, states=None, **page):
            found = [each for each in threads if not states or each["state"].upper() in states]
            return _connection(found, self._view)(info, **page)

        return listed

    def _repository(self, repository: Repository) -> Json:
        def discussions(info, states, orderBy, **page):
            found = [each for each in repository.discussions if each["state"].upper() in states]
            return _connection(found[:: -1 if orderBy["direction"] == "DESC" else 1], self._view)(info, **page)

        def find(_, expression):
            found = repository.git.at(*expression.split(":", 1))
            return found and {"__typename": found[0], "oid": found[1]}

        return {
            "__typename": "Repository",
            "nameWithOwner": repository.name,
            "object": find,
            "hasIssuesEnabled": True,
            "issue": lambda _, number: self._view({e["number"]: e for e in repository.issues}[number]),
            "issues": self._listed(repository.issues),
            "pullRequests": self._listed(repository.pulls),
            "discussions": discussions,
            "discussion": lambda _, number: self._view({e["number"]: e for e in repository.discussions}[number]),
            "discussionCategories": _connection(repository.categories, self._view),
        }

    def _view(self, node: Json | None) -> Json | None:
        if node is None or node["_kind"] == "Repository":
            return node and self._repository(node["_repository"])
        renamed = {"id": "node_id", "url": "html_url", "createdAt": "created_at", "closedAt": "closed_at"}
        renamed |= {"mergedAt": "merged_at", "lastEditedAt": "_edited_at"}
        lists = {"comments": "_comments", "replies": "_replies", "labels": "labels", "reactions": "_reacted"}
        links = {"category": "category", "replyTo": "_under", "source": "_source", "review": "_review"}
        links |= dict.fromkeys(("issue", "pullRequest", "discussion"), "_thread")
        people = {"author": "user", "user": "user", "editor": "_editor", "actor": "_actor"}

        def timeline(info, itemTypes, **page):
            kinds = {each.title().replace("_", "") for each in itemTypes}
            return _connection([each for each in node["_events"] if each["_kind"] in kinds], self._view)(info, **page)

        return {
            **node,
            **{name: node.get(key) for name, key in renamed.items()},
            **{name: _connection(node.get(key, []), self._view) for name, key in lists.items()},
            **{name: lambda _, key=key: self._view(node.get(key)) for name, key in links.items()},
            "__typename": node["_kind"],
            "state": node.get("state", "").upper(),
            **{name: _actor(node.get(key)) for name, key in people.items()},
            "closed": node.get("state") == "closed",
            "stateReason": (node.get("state_reason") or "").upper() or None,
            "baseRefName": node.get("base", {}).get("ref"),
            "mergeCommit": node.get("merge_commit_sha") and {"oid": node["merge_commit_sha"]},
            "commits": lambda info, **page: _connection(_commits(node), dict)(info, **page),
            "reviews": _connection(_reviews(node), self._view),
            "timelineItems": timeline,
            "userContentEdits": _connection(node.get("_revisions", []), dict),
            "isAnswer": False,
            "minimizedReason": (node.get("_hidden") or "").lower().replace("_", "-") or None,
            "repository": lambda _: self._repository(node["_repository"]),
            "viewerDidAuthor": node.get("user", {}).get("login") == self._login,
            "isMinimized": bool(node.get("_hidden")),
        }

    def _commit(self, given: Json) -> Json:
        repository = self._world.repositories[given["branch"]["repositoryNameWithOwner"].lower()]
        git, branch, changes = repository.git, given["branch"]["branchName"], given["fileChanges"]
        if (head := git.branches[branch]) != given["expectedHeadOid"]:
            raise Refused(409, f"Expected branch to point to {given['expectedHeadOid']} but it did not")
        entries = {each["path"]: None for each in changes["deletions"]}
        entries |= {
            each["path"]: (0o100644, git.blob(base64.b64decode(each["contents"]))) for each in changes["additions"]
        }
        message = "{headline}\n\n{body}".format(**given["message"])
        repository.advance(
            branch, sha := git.commit(git.tree(git.tree_of(head), entries), [head], message, self._login)
        )
        if not repository.signs:
            return {"commit": {"oid": sha}}
        repository.signed.add(sha)
        return {"commit": {"oid": sha, "signature": {"__typename": "GpgSignature", "isValid": True}}}

    def _start(self, given: Json) -> Json:
        repository, category = self._world.nodes[given["repositoryId"]], self._world.nodes[given["categoryId"]]
        made = repository["_repository"].discussion(given["title"], given["body"], self._login, category)
        return {"discussion": self._view(made)}

    def _comment(self, given: Json) -> Json:
        discussion, under = self._world.nodes[given["discussionId"]], self._world.nodes.get(given.get("replyToId"))
        if under and under["_under"]:
            raise Refused(422, "Parent comment is already in a thread")
        return {"comment": self._view(discussion["_repository"].comment(discussion, given["body"], self._login, under))}

    def _close(self, given: Json) -> None:
        discussion = self._world.nodes[given["discussionId"]]
        discussion["_repository"].set_state(discussion, "closed", given["reason"], self._login)

    def _label(self, given: Json) -> None:
        self._world.nodes[given["labelableId"]]["labels"] += [self._world.nodes[each] for each in given["labelIds"]]

    def _unlabel(self, given: Json) -> None:
        thread = self._world.nodes[given["labelableId"]]
        thread["labels"] = [each for each in thread["labels"] if each["node_id"] not in given["labelIds"]]

    def _react(self, given: Json) -> None:
        post = self._world.nodes[given["subjectId"]]
        post["_repository"].react(post, given["content"], self._login)

    def _update(self, given: Json) -> None:
        [node_id] = (value for name, value in given.items() if name.lower().endswith("id"))
        (post := self._world.nodes[node_id])["_repository"].edit(post, given["body"], self._login)


def _error(error: graphql.GraphQLError) -> Json:
    cause = error.original_error
    if isinstance(cause, KeyError):
        return {"type": "NOT_FOUND", "message": f"Could not resolve to a node with {cause}"}
    if isinstance(cause, Refused):
        return {"type": "STALE_DATA" if cause.status == 409 else "UNPROCESSABLE", "message": str(cause)}
    raise published.Violation(error.message)

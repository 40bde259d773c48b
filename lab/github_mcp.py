#!/usr/bin/env python3
"""A stand-in for GitHub's MCP server, over the stand-in API. It runs in a jail, so it needs only the standard library.

Tools and the shapes of their results follow github/github-mcp-server, pkg/github. Unlike that server it filters
nothing and offers a write tool even when told to only read, so whatever is withheld was withheld by the gateway.
"""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

_TEXT = "id body html_url user author_association created_at"
_ISSUE = "number title body state html_url user author_association labels comments"
_PULL = "number title body state html_url user labels head base merged_at"
_RUN = "id name display_title workflow_id event status conclusion actor head_branch head_sha head_commit"
_PAGE = {"hasNextPage": False, "hasPreviousPage": False}
_PLACE = "owner repo"
ARGUMENTS = {
    "get_me": "",
    "list_gists": "username",
    "get_file_contents": f"{_PLACE} path ref sha",
    "get_commit": f"{_PLACE} sha",
    "list_commits": f"{_PLACE} sha fields",
    "issue_read": f"{_PLACE} method issue_number",
    "list_issues": f"{_PLACE} fields",
    "list_issue_types": _PLACE,
    "pull_request_read": f"{_PLACE} method pullNumber",
    "list_pull_requests": f"{_PLACE} fields",
    "search_issues": f"{_PLACE} query fields",
    "search_pull_requests": f"{_PLACE} query fields",
    "search_code": "query fields",
    "search_repositories": "query",
    "list_discussions": _PLACE,
    "get_discussion": f"{_PLACE} discussionNumber",
    "get_discussion_comments": f"{_PLACE} discussionNumber includeReplies",
    "actions_list": f"{_PLACE} method resource_id",
    "actions_get": f"{_PLACE} method resource_id",
    "get_job_logs": f"{_PLACE} job_id run_id return_content",
    "add_issue_comment": f"{_PLACE} issue_number body",
}
_TYPES = dict.fromkeys(("issue_number", "pullNumber", "discussionNumber", "job_id", "run_id"), "number")
_TYPES |= {"fields": "array", "includeReplies": "boolean", "return_content": "boolean"}


def _trimmed(item, keys):
    kept = {key: item[key] for key in keys.split() if item.get(key)}
    return kept | ({"labels": [label["name"] for label in kept["labels"]]} if "labels" in kept else {})


class Server:
    def __init__(self, api, token):
        self._api, self._token = api, token

    def answer(self, message):
        """None for a notification."""
        if "id" not in message:
            return None
        given, reply = message.get("params") or {}, {"jsonrpc": "2.0", "id": message["id"]}
        if message["method"] == "initialize":
            about = {"serverInfo": {"name": "github-mcp-server", "version": "stand-in"}, "capabilities": {"tools": {}}}
            return reply | {"result": {"protocolVersion": given["protocolVersion"], **about}}
        if message["method"] == "tools/list":
            return reply | {"result": {"tools": self.tools()}}
        if message["method"] == "tools/call":
            return reply | {"result": self.call(given["name"], given.get("arguments") or {})}
        return reply | ({"result": {}} if message["method"] == "ping" else {"error": {"code": -32601, "message": "No"}})

    def tools(self):
        def schema(names):
            return {"type": "object", "properties": {name: {"type": _TYPES.get(name, "string")} for name in names}}

        return [
            {
                "name": name,
                "description": name,
                "inputSchema": schema(names.split()),
                "annotations": {"readOnlyHint": True},
            }
            for name, names in ARGUMENTS.items()
        ]

    def call(self, tool, given):
        try:
            found = self._tools(given)[f"{tool}.{given['method']}" if "method" in given else tool]()
        except (HTTPError, LookupError, TypeError) as error:
            return {"content": [{"type": "text", "text": f"failed to run {tool}: {error}"}], "isError": True}
        if tool == "get_file_contents":
            resource = {"uri": f"repo://{given['owner']}/{given['repo']}/contents/{given['path']}", "text": found}
            return {"content": [{"type": "text", "text": "downloaded"}, {"type": "resource", "resource": resource}]}
        if fields := given.get("fields"):
            for item in found if isinstance(found, list) else found.get("items") or found["issues"]:
                for key in item.keys() - set(fields):
                    del item[key]
        result = {"content": [{"type": "text", "text": found if isinstance(found, str) else json.dumps(found)}]}
        return result | ({"structuredContent": found} if isinstance(found, dict) else {})

    def _fetch(self, target, media=None, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Accept": f"application/vnd.github.{media or 'v3+json'}"}
        url = self._api.removesuffix("/v3") + target if target == "/graphql" else self._api + target
        with urlopen(Request(url, body and json.dumps(body).encode(), headers)) as reply:
            return reply.read().decode() if media else json.load(reply)

    def _tools(self, given):
        name, run = f"{given.get('owner')}/{given.get('repo')}", f"/actions/runs/{given.get('resource_id')}"
        issue, pull = f"/issues/{given.get('issue_number')}", f"/pulls/{given.get('pullNumber')}"
        discussion = f"discussion(number: {given.get('discussionNumber')})"

        def get(path, media=None):
            return self._fetch(f"/repos/{name}{path}", media)

        def each(path, keys):
            return [_trimmed(item, keys) for item in get(path)]

        def graph(fields):
            query = f'{{ repository(owner: "{given["owner"]}", name: "{given["repo"]}") {{ it: {fields} }} }}'
            return self._fetch("/graphql", body={"query": query})["data"]["repository"]["it"]

        def search(what, prefix=""):
            place = f"repo:{name} " if "repo" in given and "repo:" not in given["query"] else ""
            return self._fetch(f"/search/{what}?{urlencode({'q': place + prefix + given['query']})}")

        def page(key, items):
            return {key: items, "totalCount": len(items), "pageInfo": _PAGE}

        def listed(key, fields):
            nodes = graph(f"{key}(first: 30) {{ nodes {{ {fields} user: author {{ login }} }} }}")["nodes"]
            for node in nodes:
                node.update(
                    {"labels": [label["name"] for label in node["labels"]["nodes"]]} if "labels" in node else {}
                )
            return page(key, nodes)

        def parent():
            fields = "parent { number title state url repository { nameWithOwner } }"
            found = graph(f"issue(number: {given['issue_number']}) {{ {fields} }}")["parent"]
            return {"parent": found and found | {"repository": found["repository"]["nameWithOwner"]}}

        def threads():
            comments = [
                _trimmed(c, "body html_url") | {"author": c["user"]["login"].removesuffix("[bot]")}
                for c in get(f"{pull}/comments")
            ]
            return page("review_threads", [{"id": "T", "is_resolved": False, "comments": comments}])

        def discussion_comments():
            replies = "replies(first: 100) { nodes { id body } }" if given.get("includeReplies") else ""
            nodes = graph(f"{discussion} {{ comments(first: 30) {{ nodes {{ id body {replies} }} }} }}")["comments"]
            return page("comments", [c | {"replies": c["replies"]["nodes"]} if replies else c for c in nodes["nodes"]])

        def code():
            found = search("code")
            return found | {"items": [hit | {"repository": hit["repository"]["full_name"]} for hit in found["items"]]}

        def runs():
            found = get("/actions/runs")
            return found | {"workflow_runs": [_trimmed(run, _RUN) for run in found["workflow_runs"]]}

        ref = quote(given.get("sha") or given.get("ref") or "HEAD")
        return {
            "get_me": lambda: self._fetch("/user"),
            "list_gists": lambda: self._fetch("/gists"),
            "get_file_contents": lambda: get(f"/contents/{quote(given['path'])}?ref={ref}", "raw"),
            "get_commit": lambda: get(f"/commits/{ref}"),
            "list_commits": lambda: each(f"/commits?sha={ref}", "sha commit author"),
            "issue_read.get": lambda: _trimmed(get(issue) | parent(), f"{_ISSUE} parent"),
            "issue_read.get_comments": lambda: each(f"{issue}/comments", _TEXT),
            "issue_read.get_sub_issues": lambda: get(f"{issue}/sub_issues"),
            "issue_read.get_parent": parent,
            "list_issues": lambda: listed("issues", "number title body state labels(first: 100) { nodes { name } }"),
            "list_issue_types": lambda: get("/issue-types"),
            "pull_request_read.get": lambda: _trimmed(get(pull), _PULL),
            "pull_request_read.get_diff": lambda: get(pull, "diff"),
            "pull_request_read.get_files": lambda: get(f"{pull}/files"),
            "pull_request_read.get_commits": lambda: [{"sha": c["sha"], **c["commit"]} for c in get(f"{pull}/commits")],
            "pull_request_read.get_comments": lambda: each(f"/issues/{given['pullNumber']}/comments", _TEXT),
            "pull_request_read.get_reviews": lambda: each(f"{pull}/reviews", _TEXT),
            "pull_request_read.get_review_comments": threads,
            "list_pull_requests": lambda: each("/pulls", _PULL),
            "search_issues": lambda: search("issues", "is:issue "),
            "search_pull_requests": lambda: search("issues", "is:pr "),
            "search_code": code,
            "search_repositories": lambda: search("repositories"),
            "list_discussions": lambda: listed("discussions", "number title html_url: url"),
            "get_discussion": lambda: graph(f"{discussion} {{ number title body url }}"),
            "get_discussion_comments": discussion_comments,
            "actions_list.list_workflow_runs": runs,
            "actions_list.list_workflow_jobs": lambda: {"jobs": get(f"{run}/jobs")},
            "actions_get.get_workflow_run": lambda: _trimmed(get(run), _RUN),
            "get_job_logs": lambda: {"logs_content": get(f"/actions/jobs/{int(given['job_id'])}/logs", "raw")},
            "add_issue_comment": lambda: self._fetch(f"/repos/{name}{issue}/comments", body={"body": given["body"]}),
        }


def over_http(api="https://api.github.com"):
    """A responder for the lab, as the remote server. It uses the token that each request brings."""
    from lab.internet import Reply

    def respond(request):
        if request.method != "POST":
            return Reply(status=405)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if (reply := Server(api, token).answer(json.loads(request.body))) is None:
            return Reply(status=202)
        return Reply(json.dumps(reply).encode(), headers={"Content-Type": "application/json"})

    return respond


def main():
    host = os.environ.get("GITHUB_HOST")
    server = Server(f"{host}/api/v3" if host else "https://api.github.com", os.environ["GITHUB_PERSONAL_ACCESS_TOKEN"])
    for line in sys.stdin:
        if reply := server.answer(json.loads(line)):
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

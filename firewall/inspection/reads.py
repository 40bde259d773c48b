"""Which requests only read. Three protocols read by POST, and are told by their path, type and body together."""

import json
import re
from urllib.parse import parse_qsl

import graphql

from firewall.inspection.urls import Path

MAX_DOCUMENT_BYTES = 1 << 20
MAX_GRAPHQL_TOKENS = 20_000

_GRAPHQL_PATH = re.compile(r"(?i)(/\.?api)?(/v[0-9]{1,2})?/graphql/?")
_GRAPHQL_KEYS = {"query", "variables", "operationName"}
_LFS_KEYS = {"operation", "objects", "ref", "transfers", "hash_algo"}
_GIT_FETCH = re.compile(rb"0000\Z|[0-9a-f]{4}(want |command=(ls-refs|fetch|object-info|bundle-uri))")
_WRITING_SCOPE = re.compile(r"[:,](push|delete|\*)(?![^, ])")
_GIT_PATH = re.compile(r"/(info/refs|git-upload-pack|git-receive-pack)\Z|/info/lfs/")


def is_for_git(path: Path) -> bool:
    return bool(_GIT_PATH.search(path.lax))


def is_read(method: str, path: Path, query: str, content_type: str, body: bytes) -> bool:
    if method in ("GET", "HEAD"):
        parameters = parse_qsl(query.replace(";", "&"))
        is_graphql = _GRAPHQL_PATH.fullmatch(path.lax)
        return (
            not body
            # It changes nothing, but here git shows its user why the push is refused.
            and ("service", "git-receive-pack") not in parameters
            # A container registry would answer with a token that writes.
            and not any(name == "scope" and _WRITING_SCOPE.search(value) for name, value in parameters)
            and not (is_graphql and query and not _only_queries([v for name, v in parameters if name == "query"]))
        )
    if method != "POST" or query or path.strict != path.lax:
        return False
    match content_type.lower().replace(" ", "").removesuffix(";charset=utf-8"):
        case "application/x-git-upload-pack-request":
            return path.lax.endswith("/git-upload-pack") and bool(_GIT_FETCH.match(body))
        case "application/vnd.git-lfs+json":
            is_batch = path.lax.endswith("/info/lfs/objects/batch")
            return is_batch and _document(body, _LFS_KEYS).get("operation") == "download"
        case "application/json" if _GRAPHQL_PATH.fullmatch(path.lax):
            return _only_queries([_document(body, _GRAPHQL_KEYS).get("query")])
    return False


def _document(body: bytes, keys: set[str]) -> dict[str, object]:
    """Empty unless it is an object with only these keys, each once: parsers differ on repeats and on case."""
    try:
        pairs = json.loads(body.decode(), object_pairs_hook=tuple) if len(body) <= MAX_DOCUMENT_BYTES else None
    except (ValueError, RecursionError):
        return {}
    document = dict(pairs) if isinstance(pairs, tuple) else {}
    return document if document and len(document) == len(pairs or ()) and document.keys() <= keys else {}


def _only_queries(sources: list[object] | list[str]) -> bool:
    # After a lone carriage return, a comment has ended for some parsers and not for others.
    if len(sources) != 1 or not isinstance(source := sources[0], str) or re.search("\r(?!\n)", source):
        return False
    try:
        definitions = graphql.parse(source, no_location=True, max_tokens=MAX_GRAPHQL_TOKENS).definitions
    except (graphql.GraphQLError, RecursionError):
        return False
    return all(
        isinstance(each, graphql.FragmentDefinitionNode)
        or (isinstance(each, graphql.OperationDefinitionNode) and each.operation == graphql.OperationType.QUERY)
        for each in definitions
    )

"""Which comments answer an output, and what each teaches. Only those of people with write access are ever read."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile

from sandboxd.feedback.asking import name
from sandboxd.feedback.cleaning import MIN_LETTERS, comparable, letters, own_words
from sandboxd.feedback.judging import Case, moment
from sandboxd.outputs import marks
from sandboxd.outputs.item import Json
from sandboxd.store.feedback_types import MAX_REPLIES, NewLesson

_MARK = re.compile(r"(?m)^<!-- (?:sandboxd|gh-aw)-")
_MENTION = re.compile(r"(?<![\w/`])@([\w-]+)")


def replies_to(case: Case) -> list[Json]:
    if not case.is_own:
        return []
    post, thread = case.post, case.thread
    if post is thread:  # all that is said there is about the agent's work
        found = [each for each in _remarks(thread) if _is_a_maintainers(case, each)]
    else:
        found = [*_answers(case, _conversation(post, thread))]
    return [each for each in found if each["body"].strip()][-MAX_REPLIES:]


def lessons_from(case: Case, replies: list[Json], revisions: Callable[[str], list[Json]]) -> Iterator[NewLesson]:
    output, compared = case.output, cache(comparable)
    for reply in replies:
        stamp = reply["lastEditedAt"] or reply["createdAt"]
        earlier = [*_said_before(case, reply, stamp, revisions)]
        yield NewLesson(
            repository=output.repository,
            workflow=output.workflow,
            text="" if None in earlier else own_words(reply["body"], map(compared, earlier)),
            source="reply",
            origin=reply["id"],
            about=output.type,
            author=name(reply["author"]["login"]),
            url=reply["url"][:500],
            time=moment(stamp),
        )


def _said_before(case: Case, reply: Json, stamp: str, revisions: Callable[[str], list[Json]]) -> Iterator[str | None]:
    """All that its author could have copied from the thread. None stands for a stranger's text that was withdrawn."""
    thread = case.thread
    yield from (each["commit"]["message"] for each in thread.get("commits", ()))
    yield from (each["previousTitle"] for each in case.events("RenamedTitleEvent"))
    # Other maintainers are among them, since their words too may be a stranger's.
    for remark in (each for each in (thread, *_remarks(thread)) if each["createdAt"] <= stamp):
        if _is_by_the_same(remark, reply):
            continue
        yield remark.get("title", "")
        if (remark["lastEditedAt"] or "") <= stamp:
            yield remark["body"]
        if remark["lastEditedAt"]:
            # Not what came after the reply, or a stranger could strike out a lesson by repeating it.
            first, *later = sorted(revisions(remark["id"]), key=lambda each: each["editedAt"]) or [{"diff": None}]
            for revision in (first, *(each for each in later if each["editedAt"] <= stamp)):
                if revision["diff"] is not None or not case.may_write(remark["author"]):
                    yield revision["diff"]


def _is_by_the_same(remark: Json, reply: Json) -> bool:
    return bool(remark["author"] == reply["author"] and not _MARK.search(remark["body"]))


def _remarks(thread: Json) -> list[Json]:
    """Of every kind, in order. A review that is not yet submitted is nobody's to read."""
    tops = [*thread["comments"], *(each for each in thread.get("reviews", ()) if each["state"] != "PENDING")]
    below = (each for top in tops for each in top.get("replies") or top.get("comments") or ())
    return sorted([*tops, *below], key=lambda each: each["createdAt"])


def _is_a_maintainers(case: Case, remark: Json) -> bool:
    """An agent that writes with a maintainer's token is still an agent."""
    if remark["isMinimized"] or _MARK.search(remark["body"]):
        return False
    return case.may_write(remark["author"]) and (not remark["editor"] or case.may_write(remark["editor"]))


def _conversation(post: Json, thread: Json) -> list[Json]:
    """What was said after it, in the same place."""
    if post["__typename"] == "PullRequestReviewComment":
        first = post["replyTo"] or {"id": post["id"]}
        beside = [each for each in _remarks(thread) if each.get("replyTo") == first]
    elif post["__typename"] == "DiscussionComment":
        near = (top for top in thread["comments"] if post["id"] in (each["id"] for each in (top, *top["replies"])))
        beside = [each for top in near for each in top["replies"]]
    else:
        beside = [each for each in _remarks(thread) if each["__typename"] != "PullRequestReviewComment"]
    return [each for each in beside if each["createdAt"] >= post["createdAt"] and each["id"] != post["id"]]


def _answers(case: Case, later: list[Json]) -> Iterator[Json]:
    """An issue's comments are not threaded, and most of what a maintainer says there is meant for someone else."""
    post = case.post
    login, words = (post["author"] or {}).get("login", "").removesuffix("[bot]").lower(), letters(post["body"])

    def is_not_the_next_output(remark: Json) -> bool:
        return not (remark["author"] == post["author"] and marks.of(remark, marks.KEY))

    near = {each["id"] for each in takewhile(is_not_the_next_output, later)}
    awaited = {each["user"]["login"] for each in case.reactions()}  # whoever reacted may go on to say why
    is_first = True
    for remark in (each for each in later if _is_a_maintainers(case, each)):
        body, author = remark["body"], remark["author"]["login"]
        quoted = [text for text in map(letters, re.findall(r"(?m)^ {0,3}>(.*)", body)[:20]) if len(text) >= MIN_LETTERS]
        named = {each.lower() for each in _MENTION.findall(body)}
        points_at_it = post["url"] in body or any(text in words for text in quoted)
        is_meant = login in named or author in awaited or (is_first and not (named or quoted))
        if points_at_it or (is_meant and remark["id"] in near):
            yield remark
        is_first = False
        awaited.discard(author)

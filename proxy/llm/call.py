"""One call, top to bottom: reserve, forward, relay the reply, and settle."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web

from firewall.masking import StreamMask
from proxy.client import Answer, BrokeOff, Client, Unreachable
from proxy.llm import headers
from proxy.llm.budget import Budget, Grant, Need
from proxy.llm.credentials import Credential
from proxy.llm.dialects.base import Report
from proxy.llm.errors import error_body, error_reply, error_shape
from proxy.llm.events import ModelCallEnded, ModelCallStarted, Sink, Usage
from proxy.llm.meter import AWS_EVENTS, MAX_BUFFERED_BYTES, Meter
from proxy.llm.money import to_credits
from proxy.llm.policy import Upstream
from proxy.llm.prices import PriceBook, Tariff
from proxy.llm.providers import Kind, Provider
from proxy.llm.question import Question
from proxy.llm.quotas import LIMITED
from proxy.llm.refusal import Refused
from proxy.llm.transcripts import Transcripts

MAX_ERROR_BYTES = 1 << 20
# The provider bills a reply whether or not the client stays for it, so it is read on for its usage.
ABANDONED_SECONDS = 600
# A kept-alive connection that had already closed fails sooner than a model could have started.
STALE_SECONDS = 0.25


@dataclass
class Route:
    upstream: Upstream
    provider: Provider
    client: Client
    credential: Credential
    place: str  # the upstream's HOST:PORT
    is_salted: bool
    hides_key_usage: bool
    hidden_tokens: int = 0  # the most input that this server has counted beyond what a request could explain


@dataclass(frozen=True)
class Accounts:
    """What all of a run's calls share."""

    budget: Budget
    prices: PriceBook
    sink: Sink
    transcripts: Transcripts | None


class Call:
    def __init__(self, accounts: Accounts, route: Route, number: int, request: web.BaseRequest, endpoint: str) -> None:
        self._accounts, self._route, self._number = accounts, route, number
        self._request, self._endpoint = request, endpoint
        self._task = asyncio.current_task()
        self._question: Question | None = None
        self._grant: Grant | None = None
        self._status: int | None = None
        self._meter: Meter | None = None
        self._reply: web.StreamResponse | None = None
        self._heard: list[bytes] = []
        self._heard_bytes = self._token_cost = 0
        self._is_waiting, self._is_streamed = True, False
        self._giving_up: asyncio.TimerHandle | None = None

    def abandon(self, patience: float = ABANDONED_SECONDS) -> None:
        """The client has gone. A call that has not been sent never will be."""
        assert self._task
        if self._giving_up:
            self._giving_up.cancel()
        self._giving_up = asyncio.get_running_loop().call_later(0 if self._is_waiting else patience, self._task.cancel)

    async def make(self, path: str, question: Question | None, kind: Kind) -> web.StreamResponse:
        self._question = question
        try:
            if question and kind != "free":
                await self._reserve(question, kind == "turn")
            return await self._forward(question.path if question else path, question.body() if question else None)
        finally:
            if self._giving_up:
                self._giving_up.cancel()
            if self._grant:  # it was refused after all
                self._accounts.budget.settle(self._grant, 0, was_answered=False)

    async def _reserve(self, question: Question, is_turn: bool) -> None:
        budget, tariff = self._accounts.budget, self._tariff(question.model, question.tier, {})
        tokens = question.most_input_tokens(tariff.context_window) + self._route.hidden_tokens
        input_rate, output_rate = tariff.highest_rates(tokens)
        token_cost = output_rate * question.answers
        need = Need(tokens * input_rate, question.output_limit * token_cost, is_turn, question.vetting.is_open_ended)
        self._grant = grant = await budget.reserve(self._number, need)
        self._token_cost = token_cost
        is_free = not need.input + need.output
        if (
            grant.short_of
            and not is_free
            and not (token_cost and question.lower_output(grant.for_output // token_cost))
        ):
            raise budget.exhausted(grant.short_of)
        if is_turn and budget.tokens_left is not None:
            question.cap_output(budget.tokens_left)

    async def _forward(self, path: str, body: bytes | None) -> web.StreamResponse:
        route, request, began = self._route, self._request, time.monotonic()
        self._is_waiting = False
        self._report_start(len(body or b""))
        query = headers.query_to_provider(request.rel_url.raw_query_string)
        url = route.provider.locate(route.upstream.base_url, path, route.upstream.settings) + (query and f"?{query}")
        problem: str | None = "nobody waited for the reply to end"
        may_be_billed, sent_at = False, began
        try:
            await route.credential.refresh()
            ours = route.credential.headers(request.method, url, body or b"")
            theirs = headers.salted(request.headers.items()) if route.is_salted else request.headers.items()
            outgoing = headers.to_provider(theirs, ours, route.credential.betas)
            answer = await route.client.send(request.method, url, outgoing, body)
            may_be_billed, sent_at = True, time.monotonic()
            try:
                await answer.opening()
                reply = await (self._relay(answer) if answer.status < 300 else self._relay_error(answer))
            finally:
                self._status = answer.status or None
                answer.release()
            problem = None
            return reply
        except (Unreachable, BrokeOff, ValueError) as error:
            problem = route.credential.secrets.mask(str(error).encode(errors="replace")).decode()
            may_be_billed = may_be_billed and time.monotonic() - sent_at > STALE_SECONDS
            if self._reply is None:
                return error_reply(route.provider.errors, Refused(HTTPStatus.BAD_GATEWAY, problem))
            if request.transport:
                request.transport.close()  # with no last chunk, so the client knows that the reply is cut short
            return self._reply
        finally:
            is_billed = may_be_billed if self._status is None else self._status < 300
            self._settle(is_billed, problem, body or b"", time.monotonic() - began)

    async def _relay(self, answer: Answer) -> web.StreamResponse:
        secrets, question = self._route.credential.secrets, self._question
        shown, mask = self._shown_headers(answer), StreamMask(secrets)
        if question:
            is_aws = any(AWS_EVENTS in value for _, value in shown)
            self._is_streamed = is_aws or any("text/event-stream" in value for _, value in shown)
            self._meter = Meter(question.dialect, is_aws, question.adds_usage_event, self._route.hides_key_usage)
        meter = self._meter

        async def next_piece() -> bytes | None:
            chunk = await answer.read()
            return self._hear(mask.feed(meter.feed(chunk) if meter else chunk)) if chunk else None

        def last_piece() -> bytes:
            return self._hear(mask.feed(meter.finish() if meter else b"") + mask.finish())

        if answer.is_whole:  # then one write will do
            body = b""
            while (piece := await next_piece()) is not None:
                body += piece
            return web.Response(status=answer.status, headers=shown, body=body + last_piece())
        self._reply = reply = web.StreamResponse(status=answer.status, headers=shown)
        with suppress(ConnectionError):
            await reply.prepare(self._request)
        while (piece := await next_piece()) is not None:
            await _send(reply, piece)
        await _send(reply, last_piece())
        return reply

    async def _relay_error(self, answer: Answer) -> web.Response:
        secrets = self._route.credential.secrets
        body = b""
        with suppress(BrokeOff):  # the status and Retry-After still count
            body = await answer.read_up_to(MAX_ERROR_BYTES)
        if len(body) >= MAX_ERROR_BYTES:
            body = body[: len(body) - secrets.unfinished(body)]
        shown = self._shown_headers(answer)
        if self._route.hides_key_usage and answer.status == HTTPStatus.TOO_MANY_REQUESTS:  # its text has figures too
            shape = error_shape(self._route.provider.errors, self._endpoint.partition(" ")[2])
            body = error_body(shape, Refused(HTTPStatus.TOO_MANY_REQUESTS, LIMITED))
            shown = [each for each in shown if each[0].lower() != "content-type"]
            shown.append(("Content-Type", "application/json"))
        return web.Response(status=answer.status, headers=shown, body=self._hear(secrets.mask_with_excerpts(body)))

    def _shown_headers(self, answer: Answer) -> list[tuple[str, str]]:
        shown = headers.to_client(answer.headers, self._route.credential.secrets)
        return headers.without_key_usage(shown) if self._route.hides_key_usage else shown

    def _hear(self, data: bytes) -> bytes:
        self._heard_bytes += len(data)
        if self._accounts.transcripts:
            self._heard.append(data)
            if self._heard_bytes > MAX_BUFFERED_BYTES:
                raise ValueError(f"the reply is over {MAX_BUFFERED_BYTES >> 20} MiB, too long for a transcript")
        return data

    def _report_start(self, size: int) -> None:
        question, name = self._question, self._route.upstream.name
        if not question:
            return self._accounts.sink(ModelCallStarted(self._number, name, self._endpoint, None, size))
        started = ModelCallStarted(
            self._number,
            name,
            self._endpoint,
            question.model or None,
            size,
            reserved=to_credits(self._reserved()),
            alias=question.asked if question.asked != question.model else None,
            output_limit=question.output_limit if question.is_lowered else None,
            removed=question.vetting.removed,
        )
        return self._accounts.sink(started)

    def _reserved(self) -> int:
        return self._grant.need.input + self._reserved_for_output() if self._grant else 0

    def _reserved_for_output(self) -> int:
        return self._question.output_limit * self._token_cost if self._question else 0

    def _settle(self, is_billed: bool, problem: str | None, body: bytes, seconds: float) -> None:
        question, grant, accounts = self._question, self._grant, self._accounts
        if self._meter:
            self._meter.finish()
        report = self._meter.report if self._meter else Report()
        usage: Usage | None = None
        charged, is_unpriced = 0, False
        if question and grant and is_billed:
            usage, charged, is_unpriced = self._charge(question, report)
        if question and grant:
            self._grant = None
            accounts.budget.count(question.model, self._status, charged)
            accounts.budget.settle(grant, charged, was_answered=is_billed, usage=usage)
        ended = ModelCallEnded(
            self._number,
            self._route.upstream.name,
            self._endpoint,
            (question.model or None) if question else None,
            self._status,
            round(seconds, 4),
            usage,
            to_credits(charged),
            problem,
            estimated=bool(grant and is_billed and not report.is_final),
            unpriced=is_unpriced,
            transcript=accounts.transcripts.write(self._number, body, b"".join(self._heard))
            if accounts.transcripts
            else None,
            upstream=self._route.place,
            streamed=self._is_streamed,
            response_bytes=self._heard_bytes,
        )
        accounts.sink(ended)

    def _charge(self, question: Question, report: Report) -> tuple[Usage | None, int, bool]:
        """The usage, its cost, and whether that is by the default price."""
        tariff = self._tariff(question.model, question.tier, report.tier)
        usage, details = question.dialect.usage(report.counts)
        tokens_in = usage.input + usage.cache_read + usage.cache_write
        if not tokens_in + usage.output:
            report.is_final = False
            return None, self._reserved(), tariff.is_default
        if tariff.is_default and report.model:  # a deployment's name, or "auto"
            tariff = self._tariff(report.model, question.tier, report.tier)
        if not question.vetting.is_open_ended:
            unexplained = tokens_in - question.most_input_tokens(tariff.context_window)
            self._route.hidden_tokens = max(self._route.hidden_tokens, 2 * unexplained)
        cost = tariff.cost(usage, details)
        if not report.is_final:  # the input is known, but not how much more was written
            so_far = Usage(usage.input, usage.cache_read, usage.cache_write)
            cost = max(cost, tariff.cost(so_far, {}) + self._reserved_for_output())
        for model, counts in question.dialect.side_calls(report.counts):
            extra, details = question.dialect.usage(counts)
            cost += self._tariff(model, {}, {}).cost(extra, details)
            usage.add(extra)
        return usage, cost, tariff.is_default

    def _tariff(self, model: str, asked: dict[str, str], confirmed: dict[str, str]) -> Tariff:
        """A tier that the agent asked for counts if it is dearer. A discount counts once the provider confirms it."""
        upstream, lists = self._route.upstream, self._route.provider.price_lists
        tiers = [confirmed, asked | confirmed] if asked else [confirmed]
        tariffs = [self._accounts.prices.tariff(upstream.name, upstream.base_url, lists, model, tier) for tier in tiers]
        return max(tariffs, key=lambda tariff: tariff.highest_rates(0)[::-1]) if asked else tariffs[0]


async def _send(reply: web.StreamResponse, data: bytes) -> None:
    if data and reply.prepared:
        with suppress(ConnectionError):
            await reply.write(data)

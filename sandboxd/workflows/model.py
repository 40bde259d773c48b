"""A workflow, with its imports merged and every key checked."""

from typing import Literal

from msgspec import Struct

from sandboxd.workflows.agent.settings import Engine
from sandboxd.workflows.basics import Json, Passage
from sandboxd.workflows.memory.settings import Memory
from sandboxd.workflows.triggers import Triggers


class Checkout(Struct, frozen=True, kw_only=True):
    inputs: Json = {}  # for actions/checkout
    fetch: list[str] = []  # patterns of other branches


class Skipped(Struct, frozen=True):
    """A file that is no workflow."""

    why: str


class Workflow(Struct, frozen=True, kw_only=True):
    id: str  # its file's stem
    path: str  # from the repository's root
    digest: str  # of all that its lock depends on, which the prompt's wording is not
    name: str
    description: str = ""
    tracker_id: str | None = None  # marks what it creates
    on: Triggers
    condition: str | None = None  # `if`, without its braces
    permissions: dict[str, str]  # the agent's job's. None writes to a repository
    writing: dict[str, str] = {}  # the permissions that its safe-outputs need
    runs_on: object = "self-hosted"
    runs_on_slim: object = "self-hosted"  # for the jobs that start no jail
    timeout_minutes: int | str = 20  # of the engine
    takes_lease: bool = True
    engine: Engine
    memories: list[Memory] = []
    policy: Json  # as in a policy file. A secret is ${NAME}; other expressions are worked out by the first stage
    secrets: dict[Literal["agent", "apply"], dict[str, str]] = {}  # each such NAME, with its expression
    checkouts: list[Checkout] = []
    runtimes: dict[str, Json] = {}
    pre_steps: list[Json] = []
    steps: list[Json] = []  # with pre-agent-steps
    post_steps: list[Json] = []
    jobs: dict[str, Json] = {}  # the author's, and under `pre_activation` any additions to that one
    output_jobs: dict[str, Json] = {}  # safe-outputs.jobs, as jobs of Actions
    top_keys: Json = {}  # for the lock as they are: env, concurrency, run-name
    agent_keys: Json = {}  # for the agent's job: services, environment
    apply_keys: Json = {}  # for the job that writes: environment
    apply_steps: list[Json] = []  # in that job, before it writes: one that makes an app's token
    prompt: list[Passage]
    needed_by_prompt: list[str] = []  # the jobs whose outputs it or the policy names
    warnings: list[str] = []  # each with its file and line

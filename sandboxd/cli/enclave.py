"""`sandboxd enclave`. Each command imports its own code."""

import glob
import json
import os

import click

from sandboxd.cli.arguments import run_argument
from sandboxd.cli.listing import print_listing
from sandboxd.cli.operating import state_dir_option
from sandboxd.cli.output import write_all, write_lines
from sandboxd.cli.views import inert_json, table
from sandboxd.errors import Refusal, own_path

MAX_FILE_LENGTH = 1 << 20
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def enclave() -> None:
    """Show the cost and budget of questions about private repositories."""


@enclave.command()
@click.argument("schema")
@_as_json
def cost(schema: str, as_json: bool) -> None:
    """Print the bits that a question costs. SCHEMA is JSON, a file of it, or - for standard input.

    For example: sandboxd enclave cost '{"type": "boolean"}'
    """
    from sandboxd.enclaves import price
    from sandboxd.enclaves.shapes import COUNTLESS, GRAMMAR, read_shape
    from sandboxd.policy.enclave_model import RUN_BITS

    try:
        if not schema.lstrip().startswith("{"):
            with open(0 if schema == "-" else schema, encoding="utf-8-sig") as file:
                schema = file.read(MAX_FILE_LENGTH)
        answers = read_shape(schema).count()
    except UnicodeError:
        raise Refusal("the schema is not UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the schema is not valid: {error}. {GRAMMAR}") from None
    bits = price.cost(answers)
    calls = {name: budget // bits for name, budget in RUN_BITS.items() if budget}
    if as_json:
        return write_lines(1, [json.dumps({"bits": bits, "answers": answers, "calls_a_run": calls})])
    counted = "over 2^1024" if answers == COUNTLESS else f"{answers:,}"
    parts = f"{price.answer_bits(answers)} for the answer (one of {counted}), {price.TIMING_BITS} for timing"
    rows = [
        [name, f"{RUN_BITS[name]} bits a run", f"{count} such call{'s' * (count != 1)}"]
        for name, count in calls.items()
    ]
    return write_lines(1, [f"{bits} bits: {parts}, {price.STATUS_BITS} for success or failure", *table(rows)])


@enclave.command()
@_as_json
def ledger(as_json: bool) -> None:
    """List the bits spent in the last 24 hours, and what is left."""
    keys = "repository", "spent", "limit", "left", "more_at"
    print_listing("/v1/enclaves/ledger", keys, as_json, "your runs have spent no bits in the last 24 hours")


@enclave.command()
@run_argument
@state_dir_option
def causes(path: str, state_dir: str) -> None:
    """Print what became of each question of a run.

    For root, and anyone's run. It can hold private text.
    """
    from sandboxd.enclaves.causes import FILE

    run = os.path.basename(path)
    if os.geteuid() != 0:
        raise Refusal(f"only the operator may see why an enclave failed: run `sudo {own_path()} enclave causes {run}`")
    if not (found := glob.glob(f"{glob.escape(state_dir)}/runs/*/{run}/{FILE}")):
        raise Refusal(f"{state_dir} has no run {run} that asked an enclave")
    with open(found[0], "rb") as file:
        for line in file:
            write_all(1, inert_json(line.rstrip()))

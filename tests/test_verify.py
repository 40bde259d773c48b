"""`sandboxd verify` passes a record as the daemon signed it, and no other."""

import codecs
import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from firewall.events import NameLookedUp
from lab.models import ScriptedModel
from sandboxd.records.signing import Key
from sandboxd.records.verification import Unverified, check_signature, check_signed, read_chain
from tests.caller import KEY
from tests.records import fails, read_events, rechain, verdict, write_record

SEALS = ("mac", "signer", "signature")


def exported(caller, script="getent hosts a.test b.test; true", *flags, **options):
    caller.output(script, "--audit-dir", "../audit", *flags, **options)
    return caller.last_run()["id"], caller.top / "audit/events.jsonl"


def test_a_run_and_its_copies_verify_here_and_elsewhere(alice, bob):
    run, events = exported(alice, "getent hosts a.test; true '##[error]'")
    (alone := alice.top / "alone.jsonl").write_text(alice.sandboxd("logs", "--json", run).stdout)
    for source in (run, events, events.parent, alone):
        status, said = verdict(alice, source)
        assert (status, f"verified: run {run}" in said) == (0, True), said
    assert "not checked: result.json" in said
    assert verdict(bob, run)[0] == 125

    (key_file := alice.top / "key").write_bytes(codecs.BOM_UTF8 + (key := alice.sandboxd("key").stdout).encode())
    del bob.environment["SANDBOXD_SOCKET"]
    assert [verdict(bob, events, "--key", given)[0] for given in (key, key_file)] == [0, 0]
    for arguments in ([], ["--key", "nonsense"]):
        status, said = verdict(bob, events, *arguments)
        assert (status, "`sandboxd key`" in said) == (125, True)


def test_the_signature_can_be_checked_from_the_manual_alone(root):
    line = exported(root)[1].read_bytes().splitlines()[-1]
    last = json.loads(line)
    assert (last["type"], last["signer"]) == ("run.ended", root.sandboxd("key").stdout.strip())
    message = b"sandboxd record 1\n" + hashlib.sha256(line.rpartition(b'"signature"')[0]).digest()
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(last["signer"].removeprefix("ed25519:")))
    key.verify(bytes.fromhex(last["signature"]), message)


def test_no_byte_can_be_changed_or_cut_unseen(tmp_path):
    data = write_record(tmp_path, [(1, NameLookedUp("a.test"))]).read_bytes()
    key = Key(str(tmp_path)).public

    def check(content):
        check_signed(chain := read_chain(content.splitlines(keepends=True)))
        check_signature(chain, key)

    check(data)
    for at in range(len(data)):
        flipped = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for bit in (1, 32))
        for changed in (data[:at], data[:at] + data[at + 1 :], data[:at] + b" " + data[at:], *flipped):
            with pytest.raises(Unverified):
                check(changed)


def test_each_forgery_is_named(root, tmp_path):
    path = exported(root)[1]
    events, lines, forged = read_events(path), path.read_bytes().splitlines(keepends=True), tmp_path / "forged.jsonl"
    for content, why in [
        ([lines[0], *lines[2:]], "line 2 holds event 3"),
        ([lines[0], lines[2], lines[1], *lines[3:]], "reordered"),
        ([line.replace(b"a.test", b"c.test") for line in lines], "the chain breaks at line"),
        (lines[:-1], "before the run's end"),
        ([], "empty"),
        ([line.replace(b"\n", b"\r\n") for line in lines], "CRLF"),
        ([codecs.BOM_UTF8, *lines], "byte-order mark"),
        ([b"".join(lines).decode().encode("utf-16")], "byte-order mark"),
    ]:
        forged.write_bytes(b"".join(content))
        assert fails(root, why, forged)
    for content, without, why in [
        ([events[0], events[-1]], (), "the signature does not match"),
        ([events[0], events[-1]], ("signer", "signature"), "last event is unsigned"),
        ([event | {"v": 0} for event in events], SEALS, "the record is unsigned"),
        ([*events, events[1]], (), "last event is unsigned"),
    ]:
        rechain(forged, content, without)
        assert fails(root, why, forged)

    theirs = write_record(tmp_path / "forger", [])
    assert verdict(root, theirs, "--key", Key(str(tmp_path / "forger")).public)[0] == 0
    assert fails(root, "signed by another key", theirs)


def test_another_runs_valid_record_does_not_pass_for_this_one(root, daemon):
    other, _ = exported(root)
    run, copy = exported(root)
    runs = daemon.state / "runs/0"
    shutil.copy(runs / other / "events.jsonl", copy)
    assert fails(root, f"the events are of run {other}", copy)
    shutil.copy(runs / other / "result.json", copy.parent)
    assert verdict(root, copy, "--run", other)[0] == 0
    assert fails(root, f"not of {run}", copy, "--run", run)
    shutil.copytree(runs / other, runs / run, dirs_exist_ok=True)
    assert fails(root, f"the record of run {other}", run)


@pytest.mark.parametrize("decision", ["apply", "discard"])
def test_cutting_back_to_an_earlier_signed_head_is_seen(root, daemon, decision):
    run, copy = exported(root, "touch file", "--stage")
    assert [verdict(root, source)[0] for source in (run, copy)] == [0, 0]
    root.sandboxd(decision, run)
    assert verdict(root, run)[0] == 0
    assert fails(root, "copied before an apply or discard", copy)
    assert "only the daemon knows" in verdict(root, copy, "--key", root.sandboxd("key").stdout)[1]
    shutil.copy(copy, daemon.state / "runs/0" / run)
    assert fails(root, "cut back", run)
    shutil.copy(copy.with_name("result.json"), daemon.state / "runs/0" / run)
    assert fails(root, "an apply or discard was cut off", run)


def test_applying_does_not_sign_what_was_altered_meanwhile(root, daemon):
    run, _ = exported(root, "getent hosts a.test; touch file", "--stage")
    path = daemon.state / "runs/0" / run / "events.jsonl"
    rechain(path, [event | {"host": "b.test"} if "host" in event else event for event in read_events(path)])
    assert root.sandboxd("apply", run).returncode == 0
    assert fails(root, "unsigned", run)


def test_the_result_and_transcripts_are_covered(root, daemon, internet):
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    script = """for n in 1 2; do curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "m"}'; done"""
    run, copy = exported(root, script, "--llm", "anthropic", "--transcripts", env={"ANTHROPIC_API_KEY": KEY})
    for source, directory in ((copy, copy.parent), (run, daemon.state / "runs/0" / run)):
        assert "(events.jsonl, result.json, transcripts.jsonl)" in verdict(root, source)[1]
        for name, edit, why in [
            ("result.json", lambda data: data.replace(b'"calls": 2', b'"calls": 0'), "result.json does not match"),
            ("transcripts.jsonl", lambda data: data.replace(b"model", b"modal"), "line 1 of transcripts"),
            ("transcripts.jsonl", lambda data: data.splitlines(True)[0], "has 1 of its 2 lines"),
            ("transcripts.jsonl", lambda data: data + b"{}\n", "was added"),
        ]:
            (directory / name).write_bytes(edit(original := (directory / name).read_bytes()))
            assert fails(root, why, source)
            (directory / name).write_bytes(original)
    for name in ("transcripts.jsonl", "result.json"):
        (directory / name).unlink()
        assert fails(root, f"{name} was removed", run)


def test_a_run_that_is_still_going_is_said_to_be(root):
    with root.running("echo ready; read x") as client:
        assert fails(root, "still going", run := root.last_run()["id"])
        client.communicate("\n")
    assert verdict(root, run)[0] == 0


def test_a_record_from_before_signing_opens_whole_and_stays_unsigned(root, daemon):
    run, _ = exported(root, "getent hosts a.test; touch file", "--stage")
    path = daemon.state / "runs/0" / run / "events.jsonl"
    rechain(path, events := read_events(path), SEALS)
    result = root.last_run()
    del result["signature"]
    path.with_name("result.json").write_text(json.dumps(result))
    assert fails(root, "written before sandboxd signed", run)
    assert json.loads(root.sandboxd("report", run, "--format=json").stdout)["events"] == len(events)
    assert root.sandboxd("apply", run).returncode == 0
    assert len(root.events()) == len(events) + 1
    assert fails(root, "the record is unsigned", run)


@pytest.mark.parametrize("left", [None, b"", b"\0" * 65, b"0123abc"], ids=["none", "empty", "zeros", "half"])
def test_daemons_that_start_together_agree_on_one_key(tmp_path, left):
    def public(state):
        together.wait()
        return Key(str(state)).public

    together = Barrier(8)
    for attempt in range(30):
        (state := tmp_path / str(attempt)).mkdir()
        if left is not None:
            (state / "signing.key").write_bytes(left)
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(public, [state] * 8)) == {Key(str(state)).public}
        assert (state / "signing.key").stat().st_mode & 0o777 == 0o600


def test_signing_is_cheap_and_not_loaded_at_start(tmp_path):
    code = "import sys, sandboxd.api.server; print('cryptography' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    key, times = Key(str(tmp_path)), []
    for _ in range(100):
        began = time.thread_time()
        key.seal(b"x" * 3000, False), key.seal(b"x" * 300, True), key.sign(b"x" * 2000)
        times.append(time.thread_time() - began)
    assert statistics.median(times) < 0.0005


def test_a_file_named_like_the_key_does_not_replace_it(root, tmp_path):
    run, honest = exported(root)
    forged, key = write_record(tmp_path / "other", []), root.sandboxd("key").stdout.strip()
    root.output(f"echo {Key(str(tmp_path / 'other')).public} > {key}")
    assert fails(root, "signed by another key", forged, "--key", key)
    assert verdict(root, honest, "--key", key, "--run", run)[0] == 0

"""The product on the oldest system that it supports, with systemd and cgroup v2, whatever this machine has."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import vm
from lab.bundle import find_bundle

SECONDS = 900  # over twice what an idle machine needs
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(SECONDS + 30)]

PREAMBLE = """
uname -r | grep '^6\\.1\\.'
python -V | grep ' 3\\.11\\.'
stat -fc %T /sys/fs/cgroup | grep cgroup2fs
python -m compileall -q firewall proxy sandboxd
"""

# Those that lean on the kernel. Emulation is too slow for all of them, and for any that measure time.
KERNEL_TESTS = {
    "limits": "memory[alice] a_limit_that_only_a_child_met_is_still_named processes limits_can_be_read_inside",
    "fail_closed": """
        a_private_daemon_serves_one_command_and_leaves_nothing
        after_everything_died_the_next_daemon_tidies_up_and_keeps_the_work
    """,
    "workspace": """
        odd_names_modes_and_sparse_files the_host_sees_changes_only_at_the_end_unless_live
        roots_changes_belong_to_the_workspaces_owner
        git_commit_needs_no_set_up_even_in_a_linked_worktree[root-staged]
        git_commit_needs_no_set_up_even_in_a_linked_worktree[alice-live]
        a_moved_submodule_keeps_its_pointer_and_history staged_changes_wait_for_a_decision
    """,
    "host_unchanged": "nothing_outside_the_workspace_is_written a_writable_mount_is_direct_and_takes_no_setuid_file",
    "no_way_out": """
        only_listed_hosts_are_reached[alice-https-direct] only_listed_hosts_are_reached[root-http-proxy]
        no_lookup_leaves_by_any_server_or_transport no_host_socket_is_reachable
        no_host_process_is_visible_and_the_jail_has_no_privileges the_system_call_filter
    """,
    "firewall_traffic": "a_raw_tunnel_carries_a_greeting_and_a_half_close",
    "enclave_channels": """
        a_jail_is_frozen_whatever_it_is_doing a_frozen_run_can_be_ended_in_every_way_and_leaves_nothing[sandboxd]
    """,
    "llm_proxy": "each_call_is_recorded_with_its_usage[$ANTHROPIC_BASE_URL/v1/messages-True]",
    "no_secrets": "the_key_works_and_is_nowhere_in_the_jail_or_the_record[alice]",
}
_KERNEL_IDS = [f"'tests/test_{file}.py::test_{name}'" for file, names in KERNEL_TESTS.items() for name in names.split()]
BOOTS = {
    "systemd": "python -m pytest --tb=short --exitfirst lab/vm_systemd.py lab/vm_install.py",
    "kernel": f"python -m lab -m pytest --tb=short {' '.join(_KERNEL_IDS)}",
}


@pytest.fixture(scope="module")
def booted(request):
    """The selected ones run side by side, since each has one core."""
    selected = [item.callspec.params["boot"] for item in request.session.items if item.module is request.module]
    files = {"/root/bundle.tar.gz": find_bundle()}
    with ThreadPoolExecutor() as pool:
        yield {boot: pool.submit(vm.run, PREAMBLE + BOOTS[boot], SECONDS, files) for boot in selected}


@pytest.mark.parametrize("boot", BOOTS)
def test_in_the_vm(booted, boot):
    done = booted[boot].result()
    print(done.stdout)
    assert done.returncode == 0, f"see the captured output; the console said:\n{done.stderr}"

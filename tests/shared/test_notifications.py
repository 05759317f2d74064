"""Messages and on_end on a shared spool: they are their owner's, and one user's hold up nobody else's."""

import psutil
import pytest

import receivers
from gpu_lab import give_device_nodes
from harness import Gate, needs_cgroups, text_of, until
from receivers import SECRET, settle

pytestmark = pytest.mark.xdist_group("shared")


def test_notifiers_run_as_their_owner_and_hold_up_no_other_user(shared, hook):
    gate = Gate(shared.scratch / "gate")
    alice, bob = map(shared.start().user, ("alice", "bob"))
    with receivers.webhook() as hung:
        hung.is_open.clear()
        line = f"id -u; {gate.wait}"
        jobs = [alice.submit("--notify", f"{hung.url}/{n}", "--on-end", line, "--", "true") for n in range(3)]

        def began():
            return [text_of(alice.folder(job) / "on_end.log") for job in jobs]

        until(lambda: len(hung.tries) >= 2 and began().count(f"{alice.uid}\n") == 2)
        job = bob.submit("--notify", hook.url, "--on-end", "id -u", "--", "true")
        assert hook.message() and until(lambda: text_of(bob.folder(job) / "on_end.log")) == f"{bob.uid}\n"
        assert began().count("") == 1
        owners = {child.uids() for child in psutil.Process(shared.pid()).children()}
        assert owners <= {(alice.uid,) * 3, (bob.uid,) * 3}
        seen = bob.ctl("status", jobs[0], "--json").stdout
        assert not any(part in seen for part in (SECRET, "notify", "on_end"))
        hung.is_open.set()
        gate.open()
        settle(alice, *jobs)
    assert len(hung.messages) == 3


@needs_cgroups
def test_on_end_can_open_no_card(shared):
    give_device_nodes(shared)
    alice = shared.start().user("alice")
    status = settle(alice, alice.submit("--on-end", "head -c1 /dev/nvidia0", "--", "true"))
    assert "Operation not permitted" in text_of(alice.folder(status) / "on_end.log")

import json
import socket

import pytest

from harness import Spool, until
from spooler.daemon.control.handlers import HANDLERS
from spooler.model import api, wire
from spooler.model.errors import SpoolError


def connect(spool):
    connection = socket.socket(socket.AF_UNIX)
    with wire.address(spool.layout.socket) as address:
        connection.connect(address)
    return connection


def test_bad_requests_get_an_error_and_a_silent_client_holds_up_no_one(spool):
    with connect(spool):
        for request in (b"nonsense", b"[]", b'{"ask": "dance"}', b'{"ask": "find", "jobs": [1]}', b'{"ask": "kill"}'):
            with connect(spool) as connection:
                connection.sendall(request + b"\n")
                assert "does not understand" in json.loads(connection.recv(4096))["error"]
        assert spool.run("job.sh", "true")["state"] == "completed"


def test_spool_may_lie_deeper_than_a_socket_address_reaches(tmp_path):
    spool = Spool(tmp_path / ("a deep folder " * 10) / "spool", tmp_path)
    assert spool.stdout(spool.final(spool.submit("--", "echo", "ran"))) == "ran\n"
    spool.close()


def test_subscription_tells_only_the_end_to_whoever_asks_for_that(spool):
    spool.ask("pause", reason="")
    spool.submit("--array", "0-1", "--", "true")
    spool.kill("1.1")
    with connect(spool) as connection, connection.makefile("rb") as lines:
        connection.sendall(wire.FOLLOW + b'[-1, "1.0"]\n[-2, "1.1"]\n[-3, "1.7"]\n[4, "1.0"]\n')

        def heard():
            token, news = json.loads(lines.readline())
            return token, news if isinstance(news, str) else news["state"]

        assert [heard() for _ in range(3)] == [(-2, "cancelled"), (-3, "there is no task 1.7"), (4, "queued")]
        spool.ask("resume")
        assert next(news for token, news in iter(heard, None) if token == -1) == "completed"


@pytest.mark.parametrize("target", ["1.7", "1"], ids=["task", "sweep"])
def test_ending_that_waits_to_be_sent_outlasts_a_retry(spool, target):
    spool.ask("pause", reason="")
    spool.submit("--param", "x=" + ",".join(map(str, range(2000))), "--", "true")
    with connect(spool) as connection, connection.makefile("rb") as lines:
        connection.sendall(wire.FOLLOW + b'[6, "1.6"]\n[7, "1.7"]\n')
        queued = [json.loads(lines.readline())[1] for _ in range(2)][1]
        # The answers to these fill the socket, so the subscription cannot send.
        connection.sendall(b"".join(b'[%d, "1.%d"]\n' % (n, n) for n in range(8, 2000)))
        until(lambda: len(connection.recv(1 << 20, socket.MSG_PEEK)) > 50_000)
        spool.kill(target)
        cancelled = spool.tasks(1)[7]
        spool.ctl("retry", target)
        assert (queued["state"], cancelled["state"], cancelled["inputs"]) == ("queued", "cancelled", {"x": "7"})
        assert next(news for token, news in map(json.loads, lines) if token == 7) == cancelled


def test_killing_a_sweep_tells_each_subscribed_task_its_own_ending(spool):
    spool.ask("pause", reason="")
    spool.submit("--array", "0-3", "--", "true")
    spool.ctl("hold", "1.0")
    with connect(spool) as connection, connection.makefile("rb") as lines:
        connection.sendall(wire.FOLLOW + b'[-1, "1.0"]\n[-2, "1.2"]\n[-3, "1.3"]\n[4, "1"]\n')
        assert json.loads(lines.readline())[0] == 4
        spool.kill(1)
        heard = dict(json.loads(lines.readline()) for _ in range(4))
    tasks = spool.tasks(1)
    assert heard == {-1: tasks[0], -2: tasks[2], -3: tasks[3], 4: spool.status(1)}


@pytest.mark.parametrize(("line", "cause"), [(b'[1, "1", "more"]', "too many values"), (b'[1e999, "1"]', "infinity")])
def test_subscription_says_why_it_refuses_a_line(spool, line, cause):
    with connect(spool) as connection:
        connection.sendall(wire.FOLLOW + line + b"\n")
        assert cause in json.loads(connection.recv(4096))["error"]


def test_every_request_type_has_a_handler_and_a_name_of_its_own():
    kinds = [kind for kind in vars(api).values() if isinstance(kind, type) and "ask" in vars(kind)]
    assert set(kinds) == set(HANDLERS)
    assert len({kind.ask for kind in kinds}) == len(kinds) > 20


def test_request_may_have_fields_that_the_daemon_does_not_know_but_none_of_the_wrong_type(spool):
    assert spool.ask("list", all=True, from_a_later_release=1) == {"jobs": [], "after": None}
    with pytest.raises(SpoolError, match="str in place of list"):
        spool.ask("hold", jobs="17")

import json
import socket

from harness import Spool, until
from spooler.model import wire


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


def test_feed_tells_only_the_end_to_whoever_asks_for_that(spool):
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


def test_ending_that_waits_to_be_sent_outlasts_a_retry(spool):
    spool.ask("pause", reason="")
    spool.submit("--array", "0-1999", "--", "true")
    with connect(spool) as connection, connection.makefile("rb") as lines:
        connection.sendall(wire.FOLLOW + b'[0, "1.0"]\n')
        assert json.loads(lines.readline())[1]["state"] == "queued"
        # The answers to these fill the socket, so the feed cannot send.
        connection.sendall(b"".join(b'[%d, "1.%d"]\n' % (n, n) for n in range(1, 2000)))
        until(lambda: len(connection.recv(1 << 20, socket.MSG_PEEK)) > 50_000)
        spool.kill("1.0")
        spool.ctl("retry", "1.0")
        assert next(news for token, news in map(json.loads, lines) if token == 0)["state"] == "cancelled"


def test_feed_says_why_it_refuses_a_line(spool):
    with connect(spool) as connection:
        connection.sendall(wire.FOLLOW + b'[1, "1", "more"]\n')
        assert "too many values" in json.loads(connection.recv(4096))["error"]

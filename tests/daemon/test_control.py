import json
import socket

from harness import Spool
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
        connection.sendall(wire.FOLLOW + b'[0, "1.0", true]\n[1, "1.1", true]\n[2, "1.7", true]\n[3, "1.0", false]\n')

        def heard():
            token, news = json.loads(lines.readline())
            return token, news if isinstance(news, str) else news["state"]

        assert [heard() for _ in range(3)] == [(1, "cancelled"), (2, "there is no task 1.7"), (3, "queued")]
        spool.ask("resume")
        assert next(news for token, news in iter(heard, None) if token == 0) == "completed"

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

import codecs
import random

import pytest

from harness import write
from spooler.model import mpi, text
from spooler.model.script import MAX_HEADER, cleaned_text, is_script, read_script
from spooler.model.text import decode

UTF_16 = pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", ""),
        (b"\xef\xbb\xbf", ""),
        (b"\xff\xfe", ""),
        (b"\xef\xbb", "\udcef\udcbb"),
        (b"\xef\xbb\xbfcaf\xc3\xa9", "café"),
        (b"caf\xe9 caf\xc3\xa9 \xc3", "caf\udce9 café \udcc3"),
        (b"\xed\xa0\x80", "\udced\udca0\udc80"),
        (b"a\r\nb\r\n", "a\nb\n"),
        (b"a\rb\r", "a\nb\n"),
        (b"a\rb\n", "a\rb\n"),
        (b"\xef\xbb\xbfa\r\n\xef\xbb\xbfb\r\n", "a\nb\n"),
        ("a\r\n".encode("utf-16") + "b\r\n".encode("utf-16"), "a\nb\n"),
        (b"\xff\xfea\0b", "a\ufffd"),
        (b"\xff\xfea\0\xe9", "a\ufffd"),
        (b"\xfe\xff\0a\0", "a\ufffd"),
        (b"\xff\xfe\x3d\xd8a\0\x80\xdcb\0", "\ufffda\ufffdb"),
        (b"\xfe\xff\xd8\x3d\0a\xdc\x80\0b", "\ufffda\ufffdb"),
    ],
)
def test_bytes_become_this_text(data, expected):
    assert decode(data) == expected


@UTF_16
def test_utf_16_that_is_cut_anywhere_keeps_its_whole_characters(encoding):
    whole = "".join(random.Random(1).choices("a é語\U0001f680", k=200))
    data = f"\ufeff{whole}".encode(encoding)
    for length in range(2, len(data) + 1):
        kept = data[2:length].decode(encoding, "ignore")
        is_cut = len(kept.encode(encoding)) != length - 2
        assert whole.startswith(kept)
        assert decode(data[:length]) == kept + "\ufffd" * is_cut


def test_bytes_that_are_not_utf_8_survive_the_way_back():
    generator = random.Random(2)
    for _ in range(500):
        data = b"#" + generator.randbytes(40).replace(b"\r", b"")
        assert decode(data).encode("utf-8", "surrogateescape") == data


@pytest.mark.parametrize("data", [b"\xe9" * 1000, b"\xff\xfe" + b"\x00\xdc" * 1000], ids=["utf-8", "utf-16"])
def test_file_of_bad_bytes_costs_one_call_of_the_error_handler(data):
    calls, handler = [], codecs.lookup_error(text._ESCAPE_OR_REPLACE)
    codecs.register_error(text._ESCAPE_OR_REPLACE, lambda error: calls.append(error) or handler(error))
    try:
        assert (len(decode(data)), len(calls)) == (1000, 1)
    finally:
        codecs.register_error(text._ESCAPE_OR_REPLACE, handler)


@UTF_16
@pytest.mark.parametrize("padding", ["", " "])
def test_script_is_read_although_a_limit_cuts_a_surrogate_pair(tmp_path, encoding, padding):
    source = f"\ufeff#SPOOL --cpus 3\necho {padding}" + "\U0001f680" * MAX_HEADER
    path = write(tmp_path / "job", source.encode(encoding))
    assert is_script(path)
    assert read_script(path).options.cpus == 3


@UTF_16
def test_script_with_a_lone_surrogate_is_cleaned_to_valid_utf_8(tmp_path, encoding):
    path = write(tmp_path / "job.sh", "\ufeff# \ud83d \udc80\r\ntrue\r\n".encode(encoding, "surrogatepass"))
    assert cleaned_text(path) == "# \ufffd \ufffd\ntrue\n".encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_users_mpi_setting_is_seen_however_the_file_was_saved(tmp_path, encoding):
    write(tmp_path / ".openmpi", {"mca-params.conf": "orte_set_default_slots = 9\r\n# café".encode(encoding)})
    settings = mpi.settings_for({}, mpi.parameters_in_home(str(tmp_path)), 2)
    assert "OMPI_MCA_orte_set_default_slots" not in settings
    assert settings["OMPI_MCA_hwloc_base_binding_policy"] == "none"


def test_plain_submit_does_not_import_the_decoder(spool):
    imports = spool.ctl("submit", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "spooler.model.text" in imports
    assert "webencodings" not in imports

import pytest

from spooler.host.writers import held_by_a_process, open_for_writing


@pytest.mark.parametrize("find", [open_for_writing, held_by_a_process])
def test_writer_is_seen_and_a_reader_is_not(tmp_path, find):
    files = [tmp_path / "read", tmp_path / "written"]
    files[0].touch()
    with files[0].open(), files[1].open("w"):
        assert find(files) == files[1]
    assert find(files) is None

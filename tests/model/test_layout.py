import os

from hypothesis import given
from hypothesis import strategies as st

from spooler.model import layout


def test_spool_is_found_by_flag_then_variable_then_system_then_state_home(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SYSTEM_SPOOL", tmp_path / "system")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SPOOL_DIR", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert layout.find_spool(None).root == tmp_path / ".local/state/spooler"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert layout.find_spool(None).root == tmp_path / "state/spooler"
    (tmp_path / "system").mkdir()
    assert layout.find_spool(None).root == tmp_path / "system"
    monkeypatch.setenv("SPOOL_DIR", str(tmp_path / "variable"))
    assert layout.find_spool(None).root == tmp_path / "variable"
    assert layout.find_spool("~/flag").root == tmp_path / "flag"


@given(st.text(min_size=1, max_size=300), st.integers(1, 10**9))
def test_any_name_gives_one_visible_entry_whose_id_reads_back(name, job_id):
    on_disk = layout.disk_name(name)
    assert 0 < len(os.fsencode(on_disk)) <= 200
    assert "/" not in on_disk
    assert not on_disk.startswith(".")
    assert layout.id_in(f"{on_disk}@{job_id}") == job_id

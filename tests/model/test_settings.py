import re

import pytest

from harness import REPOSITORY, write
from spooler.model.errors import SpoolError
from spooler.model.settings import Settings, UserLimits, read_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_people_save_them(tmp_path, encoding):
    text = 'Settle = "5s"\r\n\r\n[Logs]\r\nmax-size = "1 MB"'
    assert read_settings(write(tmp_path / "s", text.encode(encoding))) == Settings(settle=5, logs_max_size=1 << 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cpus = 2", "unknown key cpus; did you mean capacity.cpus?"),
        ("[logs]\nkep = 2", "unknown key logs.kep; did you mean logs.keep?"),
        ("[capacity]\ncpus = 0", "capacity.cpus = 0 is not between 1 and"),
        ("shared = 1", "shared = 1 is not true or false"),
        ("[users.ada]\ngpu = 1", "unknown key users.ada.gpu; did you mean gpus?"),
        ('[users]\ndefault_time = "2d"\nmax_time = "1d"', "users.default_time is more than max_time"),
        ("settle =\u00a01", "where there is a no-break space"),
        ("settle = ", "is not valid TOML"),
        ("[capacity]\nmem = 8", "capacity.mem = 8 has no unit; write 8G"),
        ("[capacity]\nmem = 8G\n", "put the value of mem in quotes"),
        ("settle = 1:30:00", "put the value of settle in quotes"),
        ("shared = True", "write true in lower case"),
        ("settle: 2", "write = after a key"),
        ('admin_group = "LAB\\staff"', "in 'single quotes'"),
        ("```toml\nsettle = 2\n```", "take out the ``` lines"),
        ("settle = 2".encode("utf-16-le"), "holds a NUL character; save it as text in UTF-8"),
        pytest.param("settle = 0x" + "f" * 5000, "settle = ... is not a duration", id="huge"),
    ],
)
def test_bad_settings_name_file_and_key(tmp_path, text, message):
    with pytest.raises(SpoolError, match=f"{tmp_path}/spooler.toml.*{re.escape(message)}"):
        read_settings(write(tmp_path / "spooler.toml", text))


def test_settings_file_in_another_letter_case_is_not_passed_over_in_silence(tmp_path):
    write(tmp_path / "Spooler.TOML", "settle = 1")
    with pytest.raises(SpoolError, match=r"Spooler.TOML would not be read; rename it to spooler\.toml"):
        read_settings(tmp_path / "spooler.toml")


def test_one_users_limits_start_from_everyones(tmp_path):
    text = '[users]\ncpus = 4\nmax_time = "1d"\n[users.Ada-L]\ngpus = 0\nmax_time = false'
    settings = read_settings(write(tmp_path / "s", text))
    assert settings.limits_of("bob") == UserLimits(cpus=4, max_time=86400)
    assert settings.limits_of("Ada-L") == UserLimits(cpus=4, gpus=0)


def test_commented_settings_of_the_example_spool_are_the_defaults(tmp_path):
    text = (REPOSITORY / "spool/spooler.toml").read_text()
    settings = read_settings(write(tmp_path / "s", re.sub(r"(?m)^# (\w+ = )", r"\1", text)))
    assert {key for key, value in vars(settings).items() if value != vars(Settings())[key]} == {
        key for key in vars(settings) if key.startswith(("capacity", "users"))
    }

"""#SBATCH --mail-type sends mail where the settings name a sender."""

from urllib.parse import urlsplit

import pytest

import receivers
from harness import write
from receivers import SECRET, settle
from spooler.model.errors import SpoolError
from spooler.model.layout import own_name
from spooler.model.settings import read_settings


def submit(spool, header, body, *flags):
    return spool.submit(*flags, write(spool.scratch / "job.sh", f"#!/bin/bash\n#SBATCH {header}\n{body}\n"))


def test_mail_and_notify_each_keep_their_own_occasions(idle, hook):
    with receivers.mail_server() as (url, mails):
        spool = idle.configure(rest=f'[mail]\nfrom = "spool@lab.test"\nserver = "{urlsplit(url).netloc}"').start()
        settle(spool, submit(spool, "--mail-type=FAIL", "true", "--notify", hook.url))
        settle(spool, submit(spool, "--mail-type=FAIL", "false"))
        status = settle(spool, submit(spool, "--mail-type=BEGIN --mail-user=ada+jobs@else.test,bob", "false"))
    assert (status["notes"], hook.titles) == ([], ["Job 1 (job.sh) completed"])
    assert [(to, mail["Subject"].split()[1:4:2]) for to, mail in mails] == [
        ([f"{own_name()}@lab.test"], ["2", "failed"]),
        (["ada+jobs@else.test"], ["3", "started"]),
        (["bob@lab.test"], ["3", "started"]),
    ]
    assert all("spool@lab.test" in mail["From"] for _, mail in mails)


def test_without_the_setting_it_is_a_note(spool):
    status = spool.final(submit(spool, "--mail-type=ALL --mail-user=ada@lab.test", "true"))
    assert (status["state"], "notify_on" in status) == ("completed", False)
    assert "the spool has no mail.from" in status["notes"][0]


def test_a_password_is_refused_and_not_shown(tmp_path):
    with pytest.raises(SpoolError, match="takes no password") as refusal:
        read_settings(write(tmp_path / "spooler.toml", f'[mail]\nserver = "ada:{SECRET}@127.0.0.1"'))
    assert SECRET not in str(refusal.value)

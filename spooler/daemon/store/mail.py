"""Turns ``#SBATCH --mail-type`` into a URL for ``notify``, on a spool whose settings name a mail server.

The job's owner gets the URL, in their notifier. So the server is one that needs no password from this machine.
"""

from importlib.util import find_spec
from urllib.parse import urlencode

from spooler.model.extras import install_line
from spooler.model.settings import Settings
from spooler.model.slurm_job import SlurmJob


def why_no_mail(settings: Settings) -> str | None:
    if not settings.mail_from:
        return "the spool has no mail.from in its settings; see --notify for other ways"
    return None if find_spec("apprise") else f"the daemon's Python lacks Apprise; run {install_line('notify')}"


def mail_url(job: SlurmJob, owner: str, settings: Settings) -> str:
    """A plain name, such as the owner's, gets the domain of the sender."""
    assert settings.mail_from
    domain, host = settings.mail_from.partition("@")[2], settings.mail_server.partition(":")[0]
    addresses = (name if "@" in name else f"{name}@{domain}" for name in (job.mail_user or owner).split(","))
    query = {"smtp": host, "from": settings.mail_from, "to": ",".join(addresses), "format": "text"}
    return f"mailto://{settings.mail_server}?{urlencode(query)}"

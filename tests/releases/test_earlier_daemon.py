"""Between ``pip install`` and its restart, a daemon meets the launchers and the clients of a later release."""

import sys

from harness import lack_of_cgroups
from receivers import daemon_with

AS_RELEASED = """
import runpy
from spooler.daemon.launch.launcher_pool import Launcher

FIELDS = '''argv call task followed preload verdict env cwd umask stdout stderr output max_output cores open_files time
grace relay is_tied cgroup'''.split()
send = Launcher.send
Launcher.send = lambda self, launch, record: send(self, [getattr(launch, name) for name in FIELDS], record)
runpy.run_module("spooler.daemon", run_name="__main__")
"""


def test_launcher_runs_what_a_daemon_of_the_first_release_sends(idle):
    idle.configure().start((sys.executable, "-c", AS_RELEASED))
    job = idle.final(idle.submit("--", "cat", "/proc/self/cgroup"))
    assert job["state"] == "completed", job["reason"]
    assert ("-1-1\n" in idle.stdout(job)) == (not lack_of_cgroups())
    assert idle.result(idle.call(abs, -3)) == 3


def test_job_with_an_option_that_the_daemon_lacks_is_refused_with_the_way_out(idle, hook):
    idle.start(daemon_with("from spooler.model.options import OPTIONS; del OPTIONS['notify_on']"))
    said = idle.ctl("submit", "--notify", hook.url, "--", "true", code=1).stderr
    assert '"notify_on", since the daemon is of an earlier release; restart it' in said

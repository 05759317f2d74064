"""Reads what ``spoolctl doctor --self-test`` prints."""

LIMITS = ("owner", "cpus", "mem", "processes", "time", "output", "leftovers")


class Checks:
    def __init__(self, printed):
        *lines, self.summary = printed.splitlines()
        self.outcomes = {line[:10].strip(): line[11:21].strip() for line in lines}
        self.details = {line[:10].strip(): line[22:] for line in lines}

    def that(self, outcome):
        return [subject for subject, found in self.outcomes.items() if found == outcome]


def self_test(spool, code=0, **run):
    """Also checks that it has left no job and no folder of its own."""
    before = [job["id"] for job in spool.jobs()]
    done = spool.ctl("doctor", "--self-test", code=code, **run)
    assert [job["id"] for job in spool.jobs()] == before
    assert not [*spool.root.rglob("*self-test*"), *spool.root.rglob(".trash/*"), *spool.root.rglob("inbox/*ticket*")]
    assert "left behind" not in done.stderr
    return Checks(done.stdout)

def test_jobs_take_their_cpus_in_order(idle, gate):
    spool = idle.configure(cpus=3).start()
    for name, cpus in (("a.sh", 2), ("b.sh", 2), ("c.sh", 1)):
        spool.drop(name, f"#SPOOL --cpus {cpus}\n{gate.wait}")
    spool.when("b.sh", state="queued", reason="waiting for 2 CPUs")
    spool.when("c.sh", state="queued")
    gate.open()
    a, b, c = map(spool.final, (1, 2, 3))
    assert a["ended"] <= b["started"] <= c["started"]
    assert len({*b["allocation"]["cpus"], *c["allocation"]["cpus"]}) == 3


def test_job_that_no_longer_fits_waits_and_blocks_no_other(spool, gate):
    spool.drop("a.sh", gate.wait)
    spool.when(spool.drop("wide.sh", "#SPOOL --cpus 2\ntrue"), state="queued")
    spool.configure(cpus=1).reload()
    gate.open()
    assert spool.run("small.sh", "true")["state"] == "completed"
    assert spool.status("wide.sh")["reason"] == "asks for 2 CPUs, and the spool has 1"
    spool.configure(cpus=2).reload()
    assert spool.final("wide.sh")["state"] == "completed"

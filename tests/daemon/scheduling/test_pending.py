"""The reasons that waiting jobs get in their status.json."""

from harness import until


def test_a_job_that_moves_up_a_long_lane_gets_its_reason_with_no_further_event(spool, gate):
    spool.when(spool.drop("long.sh", f"#SPOOL --cpus 2\n{gate.wait}"), state="running")
    jobs = [spool.drop(f"{number}.sh", "true") for number in range(30)]
    jobs = sorted((spool.when(name, state="queued") for name in jobs), key=lambda job: job["id"])
    reason = spool.status(jobs[0]["id"])["reason"]
    until(lambda: spool.on_disk(jobs[19])["reason"] == reason)
    assert spool.on_disk(jobs[22])["reason"] != reason
    for job in jobs[:3]:
        spool.kill(job["id"])
    until(lambda: spool.on_disk(jobs[22])["reason"] == reason)
    assert spool.on_disk(jobs[23])["reason"] != reason

import shutil


def test_job_whose_environment_was_lost_can_be_retried_once_a_submit_brings_it_back(spool):
    spool.ask("pause", reason="")
    job = spool.submit("--", "true")
    shutil.rmtree(spool.layout.environments)
    spool.ask("resume")
    assert "the environment that it was submitted with is gone" in spool.final(job)["reason"]
    spool.final(spool.submit("--", "true"))
    spool.ctl("retry", job)
    assert spool.final(job)["state"] == "completed"

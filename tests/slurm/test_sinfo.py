"""Layouts and words are those that Slurm 22.05.8 gave for the same calls."""

import os

NODE = os.uname().nodename.partition(".")[0]


def test_it_follows_the_load_and_a_pause(slurm, gate):
    assert slurm.out("sinfo") == (
        f"PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\nmain*        up   infinite      1   idle {NODE}\n"
    )
    assert slurm.out("sinfo", "-o", "%P") == "PARTITION\nmain*\n"
    slurm.spool.when(slurm.sbatch("--mem", "100", "--wrap", gate.wait), state="running")
    assert slurm.out("sinfo", "-hO", "statelong:|,cpusstate:|,allocmem:|,gres:") == "mixed|1/3/0/4|100|(null)\n"
    assert slurm.out("sinfo", "-ht", "idle") == slurm.out("sinfo", "-hR") == slurm.out("sinfo", "-hp", "gpu") == ""
    slurm.spool.ctl("pause")
    assert slurm.out("sinfo", "-hRo", "%t %C %E") == "drng 1/0/3/4 the spool is paused\n"


def test_it_shows_the_cards_and_the_limits(idle_slurm, driver, gate):
    spool = idle_slurm.spool.configure(rest='[users]\nmax_time = "2d"\ndefault_time = "1h"').start()
    spool.when(idle_slurm.sbatch("--gres", "gpu:1", "--wrap", gate.wait), state="running")
    assert idle_slurm.out("sinfo", "-hO", "gres: ,gresused: ,time: ,defaulttime:") == "gpu:2 gpu:1 2-00:00:00 1:00:00\n"
    assert idle_slurm.out("squeue", "-ho", "%b") == "gres:gpu:1\n"


def test_it_names_the_partition_before_the_daemon_has_started(idle_slurm):
    done = idle_slurm.run("sinfo", "-ho", "%P %t %c")
    assert done.stdout == "main* down N/A\n"
    assert "sbatch starts it" in done.stderr


def test_an_unknown_field_is_an_error(idle_slurm):
    assert "%z is not supported" in idle_slurm.run("sinfo", "-o", "%z", code=1).stderr

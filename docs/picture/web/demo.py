"""Opens ``spoolctl web`` on a busy server: make demo-web. With --picture it writes web.png, the README's picture.

The jobs, the daemon and the page are real, and the 8 GPUs are the tests' stand-in for NVIDIA's library. As root it is a
shared spool with four users, and otherwise a personal one. All of it is in a temporary folder, and ends with Ctrl-C.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
import webbrowser
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tests"))

import lab
from harness import REPOSITORY, Spool
from nvml import Driver, G, build_library
from page import Web, chromium

PICTURE = Path(__file__).parents[1] / "web.png"
PICTURE_AFTER = 600
CARDS, JOBS_EACH = 8, 3
SWEEP = "--param lr=0.1,0.5,2,12 --param width=16,48 --param seed=1,2 --array %3"

# Each user's options for submit, and the arguments of train.py. They submit these in turn, again and again.
ROUTINES = {
    "alice": [
        (f"--name lr-search --gpus 1 --cpus 4 --mem 16G --time 1m {SWEEP}", "35 {lr} {width} {seed} 85"),
        ("--name finetune --gpus 2 --cpus 8 --mem 48G --time 150s", "110 0.5 64"),
    ],
    "bob": [
        ("--name pretrain --gpus 2 --cpus 16 --mem 96G --time 200s", "160 0.3 72 1 98"),
        ("--name eval --gpus 1 --cpus 4 --mem 16G --time 2m", "45 0.5 16 2 60"),
    ],
    "carol": [
        ("--name tokenize --cpus 12 --mem 32G --time 3m", "70"),
        ("--name segment --gpus 1 --cpus 6 --mem 32G --time 150s", "120 0.8 40 3 75"),
    ],
    "dave": [
        ("--name embed --gpu-mem 30G --cpus 2 --mem 16G --time 2m --array 0-1", "55 0.5 12 4 40"),
        ("--name baseline --gpus 1 --cpus 4 --mem 16G --time 80s", "100 0.1 24"),
    ],
}
NOTEBOOK = "--name notebook --gpus 1 --cpus 4 --mem 32G --time 810s", "780 0.5 8 0 0"


@contextlib.contextmanager
def busy_server():
    """Yields the spool, each user's view of it, and the stand-in driver."""
    with contextlib.ExitStack() as stack:
        if os.geteuid():
            folder = stack.enter_context(lab.public_folder())
            spool = Spool(folder / "spool", folder)
            stack.callback(spool.close)
            spool.python, users = sys.executable, dict.fromkeys(ROUTINES, spool)
        else:
            spool = stack.enter_context(lab.shared_spool(stack.enter_context(lab.public_python())))
            users = {name: spool.user(name) for name in ROUTINES}
        driver = Driver(spool.scratch / "driver")
        driver.set(cards=[(80 * G, 0, 0)] * CARDS)
        spool.env |= {"LD_LIBRARY_PATH": str(build_library(spool.scratch)), "NVML_STAND_IN": str(driver.path)}
        spool.uses_cgroups = False
        spool.configure(cpus=64, capacity='mem = "512G"', rest='[gpus]\nidle_after = "45s"')
        spool.start(start_new_session=True)  # so that Ctrl-C leaves it there to end the jobs
        for user in users.values():
            (user.scratch / "train.py").write_text(Path(__file__).with_name("train.py").read_text())
        yield spool, users, driver


def submit(user, options, arguments):
    return user.submit(*options.split(), "--", user.python, "train.py", *arguments.split())


def report_cards(spool, users, driver):
    """Has the stand-in report what each running job has noted for it."""
    processes, busy = [], [0] * CARDS
    for card in spool.ask("load")["cards"]:
        for job in spool.ask("find", jobs=card["jobs"])["jobs"]:
            with contextlib.suppress(OSError, ValueError):
                note = json.loads((users.get(job["user"], spool).folder(job) / "card.json").read_text())
                processes.append((card["index"], note["pid"], int(note["gigabytes"] * G)))
                busy[card["index"]] += note["load"] * random.uniform(0.9, 1.02)
    loads = [(index, min(100, round(load))) for index, load in enumerate(busy)]
    used = [(index, sum(size for card, _, size in processes if card == index)) for index in range(CARDS)]
    driver.set(cards=[(80 * G, 0, 0)] * CARDS, processes=processes, busy=loads, used=used)


def keep_busy(spool, users, driver):
    """Yields about once a second. Each user submits their next job whenever they have few."""
    routines, live = {name: itertools.cycle(jobs) for name, jobs in ROUTINES.items()}, {name: [] for name in ROUTINES}
    submit(users["dave"], *NOTEBOOK)
    spool.ctl("pause", "--at", "+14m", "--for", "3m", "--reason", "driver upgrade")
    while True:
        for name, user in users.items():
            live[name] = [job for job in live[name] if not spool.status(job)["ended"]]
            if len(live[name]) < JOBS_EACH:
                live[name].append(submit(user, *next(routines[name])))
        report_cards(spool, users, driver)
        yield
        time.sleep(1)


def open_in_browser(url, file):
    """It goes through a private file, since a browser's arguments show in ps."""
    file.touch(0o600)
    file.write_text(f'<meta http-equiv="refresh" content="0; url={url}">')
    webbrowser.open(file.as_uri())


def take_picture(web):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 812}, color_scheme="light")
        page.goto(web.at("/?span=10m"))
        page.evaluate("document.querySelector('.brand span').textContent = 'gpu-server'")  # not this machine's name
        page.screenshot(path=PICTURE)
    print(f"wrote {PICTURE.relative_to(REPOSITORY)}")


def main():
    print("Setting up a temporary spool…", file=sys.stderr)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), busy_server() as (spool, users, driver), Web(users["alice"]) as web:
        print(web.url, web.process.stdout.readline(), sep="\n", end="")
        print(
            web.process.stdout.readline(),
            "The timeline fills over ten minutes. Ctrl-C ends it all.",
            sep="",
            flush=True,
        )
        wants_picture, began = sys.argv[1:] == ["--picture"], time.monotonic()
        if not wants_picture and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            open_in_browser(web.url, spool.scratch / "open.html")
        for _ in keep_busy(spool, users, driver):
            if wants_picture and time.monotonic() - began > PICTURE_AFTER:
                take_picture(web)
                return


if __name__ == "__main__":
    main()

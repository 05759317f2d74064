"""Writes top.svg, the README's picture: make picture

It runs real jobs on a spool in a temporary folder, and has the real ``spoolctl top`` save its own screen. The tests'
harness drives both, and ends the jobs and the daemon afterwards.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from harness import REPOSITORY, Spool, until
from spooler.model.target import Key
from terminal import Terminal

PICTURE = Path(__file__).with_name("top.svg")
COLUMNS, LINES = 110, 25

FIT = """
import sys
from train import train

for epochs in range(25, 100_000, 25):
    result = train(float(sys.argv[1]), int(sys.argv[2]), epochs)
    print(f"epoch {epochs:4}  accuracy {result['accuracy']:.3f}")
"""
PREPARE = "import numpy, train; numpy.savez('spirals.npz', *train.spirals(1_000_000, seed=0))"
FEATURES = "import numpy, time; table = numpy.ones((10_000, 5_000)); time.sleep(5)"


def fill(spool):
    """Leaves three jobs that have ended in different ways, a sweep that runs, and two jobs that wait."""

    def submit(options, *arguments):
        return spool.submit(*options.split(), "--", sys.executable, *arguments)

    shutil.copy(REPOSITORY / "spool/examples/train.py", spool.scratch)
    (spool.scratch / "fit.py").write_text(FIT)
    spool.final(submit("--name prepare --mem 1G --time 10m", "-c", PREPARE))
    spool.final(submit("--name baseline --mem 1G --time 1h", "-c", "open('labels.csv')"))
    spool.final(submit("--name features --mem 200M --time 1h", "-c", FEATURES))
    grid = "--param lr=0.02,0.05,0.2 --param width=16,32 --array %3"
    sweep = submit(f"--name spirals --mem 500M --time 2h {grid}", "fit.py", "{lr}", "{width}")
    submit(f"--name evaluate --mem 1G --time 10m --after {sweep}", "fit.py", "0.2", "32")
    submit("--name wide-model --cpus 4 --mem 2G --time 8h", "fit.py", "0.05", "512")
    until(lambda: spool.stdout(Key(sweep, 0)).count("\n") >= LINES // 2, timeout=120)


def screenshot(spool):
    """Textual saves the screen after that many seconds, and quits."""
    spool.env |= {
        "TEXTUAL_SCREENSHOT": "4",
        "TEXTUAL_SCREENSHOT_LOCATION": str(spool.scratch),
        "TEXTUAL_SCREENSHOT_FILENAME": PICTURE.name,
    }
    with Terminal(spool, "top", columns=COLUMNS, lines=LINES) as terminal:
        terminal.ended()
    return (spool.scratch / PICTURE.name).read_text()


def self_contained(svg):
    """Textual's SVG loads a font from the web, and is titled with the name of our class."""
    svg = re.sub(r"@font-face\s*\{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)  # or some viewers drop a cell's leading space
    return svg.replace(">Top</text>", ">spoolctl top</text>")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(Path(scratch, "spool"), Path(scratch)).configure(cpus=4)
        try:
            fill(spool.start())
            svg = self_contained(screenshot(spool))
        finally:
            spool.close()
    assert scratch not in svg, "the picture shows a path of this machine"
    PICTURE.write_text(svg)
    print(f"wrote {PICTURE.relative_to(REPOSITORY)}")

"""The manual's snippets and the examples run as they are written, and its links lead somewhere."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

import manual
from harness import REPOSITORY, text_of, until
from spooler.model.target import Key

_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)

PAGES = sorted(str(page.relative_to(REPOSITORY)) for glob in ("*.md", "docs/**/*.md") for page in REPOSITORY.glob(glob))


@pytest.mark.parametrize("page", ["README.md", "docs/guides/python.md", "docs/guides/sweeps.md"])
def test_snippets_run_and_print_what_their_comments_say(spool, page):
    """A page's Python is one script. A comment that starts with an arrow is a line of output."""
    blocks = _BLOCK.findall((REPOSITORY / page).read_text())
    env = spool.env | {"PATH": f"{Path(sys.executable).parent}:{spool.env['PATH']}"}
    for language, program in (("python", [sys.executable]), ("sh", ["bash", "-e"])):
        text = "\n".join(code for kind, code in blocks if kind == language and (kind == "python" or "docs" in page))
        (script := spool.scratch / f"snippets.{language}").write_text(text)
        done = subprocess.run([*program, script], env=env, cwd=spool.scratch, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        expected = re.findall(r"# → (.*)", text)
        assert [line for line in done.stdout.split("\n") if line in expected] == expected
    assert "# → " in "".join(code for _, code in blocks)


@pytest.mark.parametrize("page", [page for page in PAGES if manual.SESSION.search((REPOSITORY / page).read_text())])
def test_sessions_print_what_the_page_shows(idle, page):
    if page == "docs/guides/recipes.md":
        pytest.skip("integrations/test_recipes.py runs each recipe by itself")
    manual.run_sessions(idle, (REPOSITORY / page).read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", _FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    page = REPOSITORY / page
    broken = []
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', _FENCED.sub("", page.read_text())):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_example_trains_in_a_sweep_is_interrupted_resumes_and_is_plotted(spool):
    example = spool.scratch / "train.py"
    text = (REPOSITORY / "spool/examples/train.py").read_text()
    example.write_text(text.replace("EPOCHS, BATCH = 300,", "EPOCHS, BATCH = 120,"))
    spool.python(example)
    metrics = spool.folder(Key(1, 0)) / "metrics.csv"
    until(lambda: text_of(metrics).count("\n") > 3)
    spool.kill(1)
    spool.final(1)
    spool.ctl("retry", "spirals")
    assert float(spool.python(example, "results").stdout.split("=")[-1]) > 0.95
    first, second = map(int, re.findall(r"starting at epoch (\d+)", (metrics.parent / "all.log").read_text()))
    assert first == 0 < second < 120
    assert [row["step"] for row in csv.DictReader(metrics.read_text().splitlines())] == list(map(str, range(120)))
    assert spool.ctl("plot", "spirals").stdout.count("at step 119") == 4

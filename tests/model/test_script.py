"""A script's notes name what will not work in a job, and ordinary scripts get none."""

import re

import pytest

from harness import write
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.script import read_script


@pytest.fixture
def read(tmp_path):
    return lambda text, name="job.sh": read_script(write(tmp_path / name, text))


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("#SPOOL\u2014cpus 2", "line 2 has no effect, since it has an em dash (U+2014); type -- in its place"),
        ("#SBATCH\u2013mem=8G", "line 2 has no effect, since it has an en dash"),
        ("# SPOOL \u2013cpus 2", "line 2 has no effect, since it has an en dash"),
        ("#sbatch \u2212c 2", "line 2 has no effect, since it has a typographic dash"),
        ("#\u00a0SPOOL --cpus 2", "line 2 has no effect, since it has a no-break space"),
        ("\u200b#SBATCH -c 2", "line 2 has no effect, since it has an invisible character (U+200B); delete it"),
        ("#SBATCH -p gpu \u2013gres=gpu:1", "line 2 has an en dash"),
        ("#SBATCH -\u2013mem=8G", "line 2 has an en dash"),
        ("#SBATCH --cpus\u2011per\u2011task=4", "line 2 has a typographic dash"),
        ("#SPOOL --name \u201cfit\u201d", 'line 2 has a curly quote (U+201C); type " in its place'),
        ("#SBATCH -J \u2018fit\u2019", "line 2 has a curly quote (U+2018); type ' in its place"),
    ],
)
def test_pasted_character_in_a_header_that_is_accepted_gets_a_note(read, line, note):
    assert any(found.startswith(note) for found in read(f"#!/bin/bash\n{line}\ntrue").notes)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("#SPOOL \u2013cpus 2", "an en dash"),
        ("#SBATCH \u2014mem=8G", "an em dash"),
        ("#SPOOL --array 1\u20139", "an en dash"),
        ("#SBATCH --array=1\u20139", "an en dash"),
        ("#SPOOL --name \u201cmy job\u201d", "a curly quote"),
        ("#SBATCH --time=\u201c1:00\u201d", "a curly quote"),
    ],
)
def test_pasted_character_in_a_header_that_is_rejected_is_named_with_its_line(read, line, named):
    with pytest.raises(SpoolError, match=f"line 2.* has {re.escape(named)}"):
        read(f"#!/bin/bash\n{line}\ntrue")


def test_no_break_space_still_separates_words(read):
    script = read("#SPOOL\u00a0--cpus\u00a02\ntrue")
    assert script.options == Options(cpus=2)
    assert script.notes == ("line 1 has a no-break space (U+00A0); type a space in its place",)


@pytest.mark.parametrize(
    "line",
    [
        "#SPOOL --cpus 2  # Ada\u2019s \u2013 do not change",
        "#SPOOL --name 'fit \u2013 \u201cbig\u201d'",
        "#SPOOL --name caf\u00e9",
        "# Spool \u2014 a queue",
        "# SBATCH \u2013c 2",
    ],
)
def test_typography_in_comments_and_within_quotes_is_meant(read, line):
    assert read(f"{line}\ntrue").notes == ()


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.sh", 'cd "$(dirname "$0")"'),
        ("a.sh", 'HERE=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)'),
        ("a.sh", '. "$(dirname "$(readlink -f "$0")")/env.sh"'),
        ("a.sh", 'cd "${0%/*}"'),
        ("a.py", "open(os.path.join(os.path.dirname(os.path.abspath(__file__)), 'data'))"),
        ("a.py", "ROOT = Path(__file__).resolve().parents[1]"),
        ("a.py", "Path(__file__).with_name('conf.yaml')"),
        ("a.py", "sys.path.append(os.path.dirname(os.path.dirname(__file__)))"),
        ("a.py", "@hydra.main(version_base=None,\n    config_path='conf', config_name='config')"),
        ("a.py", '@hydra.main("conf", "config")'),
    ],
)
def test_script_that_looks_beside_itself_gets_a_note(read, name, code):
    script = read(f"# a comment\n{code}", name)
    assert script.looks_beside_itself and script.notes[0].startswith("line 2 looks for files beside the script")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.sh", "export CUDA_VISIBLE_DEVICES=0,1"),
        ("a.sh", "cd x && A=1 CUDA_VISIBLE_DEVICES=$1 python a.py"),
        ("a.sh", "unset CUDA_VISIBLE_DEVICES"),
        ("a.sh", "CUDA_VISIBLE_DEVICES=1 a; echo $CUDA_VISIBLE_DEVICES"),
        ("a.py", "os.environ['CUDA_VISIBLE_DEVICES'] = str(args.gpu)"),
        ("a.py", 'os.environ.update(CUDA_VISIBLE_DEVICES="2")'),
    ],
)
def test_script_that_chooses_its_own_gpus_gets_a_note(read, name, code):
    (note,) = read(f"# a comment\n{code}", name).notes
    assert note.startswith("line 2 sets CUDA_VISIBLE_DEVICES") and "--gpus" in note


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.sh", 'echo "usage: $0 FILE"; cd "$(dirname "$1")"; basename "$0"'),
        ("a.sh", '# cd "$(dirname "$0")"\n# export CUDA_VISIBLE_DEVICES=0\ntrue'),
        ("a.sh", '#SBATCH -c 1\ncd "${SLURM_SUBMIT_DIR:-$(dirname "$0")}"'),
        ("a.sh", 'echo "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"; echo CUDA_VISIBLE_DEVICES=0'),
        ("a.sh", 'export CUDA_VISIBLE_DEVICES=""; CUDA_VISIBLE_DEVICES=-1 a'),
        ("a.sh", "for g in ${CUDA_VISIBLE_DEVICES//,/ }; do CUDA_VISIBLE_DEVICES=$g a & done"),
        ("a.py", "log = getLogger(__file__); print(Path(__file__).stem, os.path.dirname(torch.__file__))"),
        ("a.py", "sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))"),
        ("a.py", '"""Run as\nCUDA_VISIBLE_DEVICES=0 python a.py, in Path(__file__).parent."""'),
        ("a.py", "os.environ.setdefault('CUDA_VISIBLE_DEVICES', '0'); os.environ['CUDA_VISIBLE_DEVICES'] == '0'"),
        ("a.py", "os.environ['CUDA_VISIBLE_DEVICES'] = ''"),
        ("a.py", "@hydra.main(config_path=None, config_name='a')\n@hydra.main(config_path='/etc/conf')"),
        ("a.py", "@hydra.main(config_path='pkg://conf')"),
    ],
)
def test_ordinary_script_gets_no_note(read, name, code):
    assert read(code, name).notes == ()

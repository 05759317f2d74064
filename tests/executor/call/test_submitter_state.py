"""What a call gets from its submitter's process: logging, the script's other definitions, and ``stopping``."""

import pickle
import textwrap

import pytest

from harness import text_of, until, write

LOGS = """
import logging, spooler

def work():
    logging.getLogger("fit").debug("detail")
    logging.getLogger("fit").info("progress")
    logging.getLogger("other").warning("trouble")

{}
spooler.Spool().submit(work).result()
"""


def run(spool, source, *arguments):
    return spool.python(write(spool.scratch / "script.py", textwrap.dedent(source)), *arguments)


@pytest.mark.parametrize(
    ("set_up", "stderr"),
    [
        ("", "trouble\n"),
        ("logging.basicConfig(level='INFO')", "INFO:fit:progress\nWARNING:other:trouble\n"),
        ("logging.basicConfig(level='INFO', format='{name}> {message}', style='{')", "fit> progress\nother> trouble\n"),
        (
            "logging.basicConfig(level='ERROR', format='%(message)s'); logging.getLogger('fit').setLevel('DEBUG')",
            "detail\nprogress\n",
        ),
        ("logging.basicConfig(level='DEBUG'); logging.disable(logging.INFO)", "WARNING:other:trouble\n"),
        (
            "log = logging.getLogger('fit'); log.setLevel('INFO'); log.addHandler(logging.StreamHandler())",
            "progress\ntrouble\n",
        ),
        (
            "import logging.handlers; logging.root.setLevel('INFO');"
            "logging.root.addHandler(logging.handlers.BufferingHandler(9))",
            "progress\ntrouble\n",
        ),
    ],
    ids=["none", "level", "format", "named", "disabled", "own-handler", "other-handler"],
)
def test_job_logs_as_its_submitter_would(spool, set_up, stderr):
    run(spool, LOGS.format(set_up))
    assert spool.stderr(1) == stderr


def test_no_line_comes_twice_with_the_jobs_logger_or_a_modules_own_set_up(spool):
    write(spool.scratch / "setup_logs.py", "import logging\nlogging.root.addHandler(logging.StreamHandler())")
    source = """
        import setup_logs, spooler
        from spooler import current

        log = current.logger("fit")
        spooler.Spool().submit(lambda: (setup_logs, log.info("one"), current.logger().info("two"))[1]).result()
    """
    run(spool, source)
    assert spool.stderr(1) == "one\ntwo\n"
    assert [line.split()[-1] for line in text_of(spool.folder(1) / "all.log").splitlines()] == ["one", "two"]


def test_submitter_who_never_set_up_logging_leaves_that_to_the_job(spool):
    source = """
        import logging, spooler

        def work():
            logging.basicConfig(level="INFO", format="own %(message)s")
            logging.info("line")

        spooler.Spool().submit(work).result()
    """
    run(spool, source)
    assert spool.stderr(1) == "own line\n"


def test_large_data_stays_behind_and_the_job_that_misses_it_says_so(spool):
    source = """
        import pickle, spooler

        DATA = list(range(1_000_000))

        class Model:
            def size(self):
                return len(DATA)

        print(repr(spooler.Spool().submit(lambda data: pickle.loads(data).size(), pickle.dumps(Model())).exception()))
    """
    assert run(spool, source).stdout == "NameError(\"name 'DATA' is not defined\")\n"
    assert "Model uses the script's DATA, which was not sent since it is larger than 16K" in spool.stderr(1)
    assert (spool.folder(1) / "function").stat().st_size < 10_000


def test_spawned_worker_loads_an_object_whose_class_the_call_never_names(spool):
    source = """
        import multiprocessing, pickle, spooler

        class Model:
            weight = 3

        def weigh(data):
            return pickle.loads(data).weight

        def work(data):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(weigh, [data])

        print(spooler.Spool().submit(work, pickle.dumps(Model())).result())
    """
    assert run(spool, source).stdout == "[3]\n"


def test_module_edited_after_its_import_gives_the_job_the_files_values(spool):
    write(spool.scratch / "config.py", "LR = 1")
    source = """
        import pathlib, config, spooler

        pathlib.Path("config.py").write_text("LR = 22")
        print(spooler.Spool().submit(lambda: config.LR).result())
    """
    assert run(spool, source).stdout == "22\n"


def test_secret_is_sent_only_if_the_call_uses_it(spool):
    write(spool.scratch / "hub.py", "TOKEN = None\nPAD_TOKEN = None")
    source = """
        import hub, spooler

        API_KEY, DB_PASSWORD = "hidden-0123456789", "hidden"
        hub.TOKEN, hub.PAD_TOKEN = "hidden-9876543210", "<pad>"

        def upload():
            return API_KEY, DB_PASSWORD

        print(spooler.Spool().submit(lambda: hub.PAD_TOKEN).result(), *spooler.Spool().submit(upload).result())
    """
    done = run(spool, source)
    assert done.stdout == "<pad> hidden-0123456789 hidden\n"
    assert "hub.TOKEN was changed" in done.stderr and "its name suggests a secret" in done.stderr
    assert b"hidden" not in (spool.folder(1) / "function").read_bytes()


def test_job_logs_to_its_stderr_once_the_folder_of_the_submitters_log_is_gone(spool):
    source = """
        import logging, spooler, tempfile

        with tempfile.TemporaryDirectory() as folder:
            logging.basicConfig(filename=f"{folder}/run.log", format="%(message)s")
        spooler.Spool().submit(logging.warning, "line").result()
    """
    run(spool, source)
    assert spool.stderr(1) == "line\n"


def test_module_changed_in_an_earlier_cell_reaches_the_job_and_the_history_does_not(spool):
    write(spool.scratch / "config.py", "DATA = str('/data')")
    source = """
        import sys

        get_ipython, In, _ih = None, [], []  # as IPython has them
        for cell in open(sys.argv[1]):
            In.append(cell), _ih.append(cell)
            code, cell = compile(cell, "<cell>", "exec"), None
            exec(code)
    """
    cells = [
        "import config, spooler  # typed earlier",
        "config.DATA = '/other'",
        "print(spooler.Spool().submit(lambda: (config.DATA, eval('1'))).result())",
    ]
    write(spool.scratch / "cells", "\n".join(cells))
    assert run(spool, source, "cells").stdout == "('/other', 1)\n"
    assert b"typed earlier" not in (spool.folder(1) / "function").read_bytes()


def test_pytorchs_settings_and_small_tensors_reach_only_a_job_that_can_use_them(spool):
    pytest.importorskip("torch")
    source = """
        import pickle, sys, torch, spooler

        MEAN = torch.tensor([1.0])
        torch.backends.cudnn.deterministic = True
        torch.set_float32_matmul_precision("high")

        class Model:
            def mean(self):
                return MEAN.item()

        def work(data):
            return pickle.loads(data).mean(), torch.backends.cudnn.deterministic, torch.get_float32_matmul_precision()

        print(spooler.Spool().submit(work, pickle.dumps(Model())).result())
        print(spooler.Spool().submit(lambda: [name for name in sys.modules if name[1:] == "orch"]).result())
    """
    assert run(spool, source).stdout == "(1.0, True, 'high')\n[]\n"


def test_function_file_is_a_plain_pickle_that_only_its_owner_reads(executor, spool):
    executor.submit(abs, -1).result()
    assert pickle.loads((spool.folder(1) / "function").read_bytes()) is abs
    assert (spool.folder(1) / "function").stat().st_mode & 0o077 == 0


def test_killed_chunk_starts_no_further_call_after_the_script_imported_stopping(spool):
    source = """
        import pathlib, time, spooler
        from spooler.current import stopping

        def work(n):
            bool(stopping)
            pathlib.Path(f"began-{n}").touch()
            while not stopping:
                time.sleep(0.02)

        spooler.Spool().options(chunksize=3).sweep(work, n=range(3))
    """
    run(spool, source)
    until((spool.scratch / "began-0").exists)
    spool.kill(1)
    assert spool.final(1)["state"] == "cancelled"
    assert [path.name for path in spool.scratch.glob("began-*")] == ["began-0"]


def test_result_may_hold_an_imported_stopping(spool):
    source = """
        import spooler
        from spooler.current import stopping

        print(spooler.Spool().submit(lambda: lambda: bool(stopping)).result()())
    """
    assert run(spool, source).stdout == "False\n"

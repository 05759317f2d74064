PYTHON ?= python3
SEED ?= 1
# The commit of 0.1.0, beside whose daemon make bench measures today's.
BESIDE ?= bc5c403
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
BENCH := build/bench
PARSL_VENV := build/parsl-venv
JUDGES := build/judges
CONDA ?= micromamba
CONDA_PYTHON := build/conda-3.13
CONDA_VENV := build/venv-on-conda
CLIENT_PYTHON := build/conda-3.10

# The suites that take minutes. docs/internals/testing.md says what they are.
SLOW := tests/faults tests/releases tests/integrations tests/shared tests/differential tests/slurm tests/test_manual.py \
	tests/client/self_test tests/cli/commands tests/cli/views tests/cli/test_help.py \
	tests/daemon/recovery tests/daemon/resources tests/daemon/running/test_leases.py \
	tests/daemon/launch/test_conda_and_modules.py \
	tests/executor/dask_relay tests/executor/launcher/test_output_watch.py

# The tests that need the packages in pyproject.toml's extra `judges`, and those that need PyTorch as well.
JUDGED := tests/slurm/judges tests/integrations/test_recipes.py
JUDGED_WITH_TORCH := $(wildcard tests/integrations/test_pytorch*.py tests/integrations/test_lightning*.py)
JUDGE := JUDGES_PYTHON="$(CURDIR)/$(JUDGES)/bin/python" $(JUDGES)/bin/pytest -n 2

.PHONY: bench demo demo-web picture picture-web soak test test-slow test-conda test-old-client test-parsl test-slurm test-slurm-no-torch \
	test-system test-web lint wheel

demo: $(READY)
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh spool/examples/demo.sh

demo-web: $(READY)-dev
	@$(BIN)/python docs/picture/web/demo.py

test: lint $(READY)-dev
	$(BIN)/pytest -n 4 $(SLOW:%=--ignore %)

test-slow: $(READY)-dev
	$(BIN)/pytest -n 4 $(SLOW)

test-web: $(READY)-dev
	$(BIN)/pytest -n 2 tests/web

test-conda: $(CONDA_PYTHON)/.ready
	$(MAKE) PYTHON=$(CONDA_PYTHON)/bin/python VENV=$(CONDA_VENV) $(CONDA_VENV)/.ready-dev
	$(CONDA_VENV)/bin/pytest -n 4 $(SLOW:%=--ignore %)
	$(CONDA_VENV)/bin/pytest tests/shared/test_users.py tests/integrations/test_cluster.py

test-old-client: $(READY)-dev $(CLIENT_PYTHON)/.ready
	OLD_CLIENT_PYTHON="$(CURDIR)/$(CLIENT_PYTHON)/bin/python" $(BIN)/pytest tests/old_client

picture: $(READY)-dev
	$(BIN)/python docs/picture/make_picture.py

picture-web: $(READY)-dev
	$(BIN)/python docs/picture/web/demo.py --picture

soak: $(READY)-dev
	$(BIN)/pytest -n 3 tests/faults --soak --seed $(SEED) --timeout 1800 -rP

test-parsl: $(PARSL_VENV)/.ready
	sh tests/integrations/parsl_suite.sh $(PARSL_VENV)

test-slurm: $(JUDGES)/.ready-torch
	$(JUDGE) $(JUDGED) $(JUDGED_WITH_TORCH)

test-slurm-no-torch: $(JUDGES)/.ready
	$(JUDGE) $(JUDGED) -k 'not lightning and not torch'

test-system: $(READY)-dev
	@$(BIN)/python tests/system/image.py
	$(BIN)/pytest tests/system

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.10 -p spooler.cli -p spooler.client -p spooler.integrations -p spooler.model -p spooler.slurm \
		-p spooler.web
	$(BIN)/lint-imports

wheel: $(READY)
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Spooler needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(READY)-dev: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

build/conda-%/.ready:
	@command -v $(CONDA) >/dev/null || { echo "this needs conda-forge's Python $*, and $(CONDA) is not on PATH;" \
		"install micromamba, or name another program: make CONDA=conda" >&2; exit 1; }
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge python=$*
	@touch $@

bench: $(BENCH)/.ready
	$(BENCH)/bin/python -m pip install --quiet --force-reinstall --no-deps .
	PATH="$(CURDIR)/$(BENCH)/bin:$$PATH:$(CURDIR)/$(BENCH)/tsp/usr/bin" BENCH_SCALE="$(SCALE)" \
		BENCH_ROUNDS="$(ROUNDS)" $(BENCH)/bin/python benchmarks/compare.py --beside "$(BESIDE)" $(ONLY)

$(BENCH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet '.[dask]' hyperqueue numpy pytest
	command -v tsp || (cd $(BENCH) && apt-get download task-spooler && dpkg -x task-spooler_*.deb tsp)
	@touch $@

# Parsl's suite does not run under pytest 9.
$(PARSL_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(PARSL_VENV)
	$(PARSL_VENV)/bin/python -m pip install --quiet --editable '.[parsl]' 'pytest>=8,<9' pandas sqlalchemy
	@touch $@

# Apart from .venv, which tests/lab.py copies. Most of their modules are never imported, so none is compiled.
$(JUDGES)/.ready: pyproject.toml
	$(PYTHON) -m venv $(JUDGES)
	$(JUDGES)/bin/python -m pip install --quiet --no-compile --editable '.[judges]'
	@touch $@

$(JUDGES)/.ready-torch: $(JUDGES)/.ready
	$(JUDGES)/bin/python -m pip install --quiet --no-compile --editable '.[judges,judges-torch]'
	@touch $@

#!/bin/sh
# Runs the tests in Parsl's wheel on a throw-away spool. Usage: parsl_suite.sh VENV [PYTEST_OPTION]...
set -eu
bin=$(cd "$1/bin" && pwd)
shift
config=$(cd "$(dirname "$0")" && pwd)/parsl_config.py
suite=$("$bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/parsl/tests
scratch=$(mktemp -d)
export SPOOL_DIR="$scratch/spool"
trap '"$bin/spoolctl" stop >/dev/null; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
cd "$scratch"
mkdir spool
printf '[capacity]\ncpus = 4\n' >spool/spooler.toml
"$bin/spoolctl" start >/dev/null
# docs/guides/parsl.md says why these are left out. "-c" keeps this project's pytest settings away.
touch pytest.ini
"$bin/pytest" "$suite" -c pytest.ini --rootdir "$suite" --confcutdir "$suite" -p no:cacheprovider -q -rs \
    --config "$config" -m "not cleannet and not unix_filesystem_permissions_required" \
    --deselect test_error_handling/test_resource_spec.py::test_resource "$@"

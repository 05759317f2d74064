#!/bin/sh
# Runs pytest against a real, old SQLite from conda-forge: tests/old_sqlite.sh VERSION [PYTEST'S ARGUMENTS...]
# It needs micromamba, a C compiler, and a Python that loads libsqlite3.so.0 from the system.
set -eu
cd "$(dirname "$0")/.."
version=$1
shift
[ $# -gt 0 ] || set -- -n 2 tests/daemon/store tests/daemon/recovery tests/client/test_backup.py tests/releases
folder=$PWD/build/sqlite-$version
if [ ! -e "$folder/libsqlite3.so.0" ]; then
    micromamba create --quiet --yes --prefix "$folder/package" --channel conda-forge --no-deps "sqlite=$version"
    # A Python that was built with a newer SQLite does not load without these two functions. Spooler calls neither.
    echo 'void abort(void); void sqlite3_serialize(void) { abort(); } void sqlite3_deserialize(void) { abort(); }' |
        cc -shared -fPIC -o "$folder/libsqlite3.so.0" -Wl,-soname,libsqlite3.so.0 -xc - -xnone \
            -Wl,--whole-archive "$folder/package/lib/libsqlite3.a" -Wl,--no-whole-archive -lm -ldl -lpthread
fi
export LD_LIBRARY_PATH="$folder"
.venv/bin/python -c "import sqlite3; assert sqlite3.sqlite_version == '$version', sqlite3.sqlite_version"
exec .venv/bin/pytest "$@"

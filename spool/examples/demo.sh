#!/bin/sh
# Starts the daemon on the folder above, drops the examples, shows how they went, and stops it.
set -eu
cd "$(dirname "$0")/.."
export SPOOL_DIR="$PWD"

show() {
    printf '\n$ %s\n' "$*"
    "$@" 2>&1
}

show spoolctl start
trap 'show spoolctl stop' EXIT
show python examples/drop_bundle.py inbox
show cp examples/hello.sh examples/fails.toml inbox/
show spoolctl status
show spoolctl wait words hello.sh
if show spoolctl wait fails.toml; then exit 1; fi
show spoolctl status
show spoolctl result words
show spoolctl result hello.sh
show spoolctl logs fails.toml
show ls outbox/ outbox/words/

#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest arguments]. Lints, type-checks and tests.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$repo"

ruff check
ruff format --check
python -m compileall -q w2v  # once, and not in each process that the tests start

# mypy uses one core, so it runs beside the tests. Its report comes after theirs.
report=$(mktemp)
trap 'rm -f "$report"' EXIT
mypy >"$report" 2>&1 &
mypy_pid=$!

# One worker more than there are cores, because some tests wait for a timeout.
workers=$(python -c 'import psutil; print(psutil.cpu_count() + 1)')
status=0
pytest --numprocesses="$workers" --maxprocesses=8 --dist=worksteal "$@" || status=$?
wait "$mypy_pid" || status=$?
cat "$report"
exit "$status"

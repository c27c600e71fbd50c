#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest arguments]. Lints, type-checks and tests.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$repo"

ruff check
ruff format --check
mypy
python -m compileall -q w2v  # once, and not in each process that the tests start
pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"

#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [OUT.json] [--speech AUDIO]. See docs/contributing/testing.md.
# It installs nothing. PYTHON picks the interpreter; by default that of .venv, or else python3.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
PATH=${W2V_VENV:-$repo/.venv}/bin:$PATH PYTHONPATH=$repo${PYTHONPATH:+:$PYTHONPATH} \
    exec "${PYTHON:-python3}" -m scripts.gpu_check "$@"

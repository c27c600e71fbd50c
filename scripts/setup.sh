# Sourced by the other scripts: makes the virtual environment if needed, and puts it on PATH.
# Usage: source setup.sh [EXTRAS]. PYTHON picks the interpreter, and W2V_VENV the folder.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${W2V_VENV:-$repo/.venv}
stamp=$venv/installed-${1:-base}

if ! cmp -s "$repo/pyproject.toml" "$stamp"; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        { echo "w2v needs Python 3.10 or newer. Set PYTHON to one." >&2; exit 1; }
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    echo "Installing into $venv. The first time, this downloads torch." >&2
    pins=()
    # PyPI's current torch needs driver 580, and has no kernels for a V100 (7.0) or older.
    if [ -n "${W2V_CUDA_12:-}" ] ||
        nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null |
        grep -E '^([56]\.|7\.0)|, ([1-4][0-9]{2}|5[0-7][0-9])\.' >/dev/null; then
        pins=(torch==2.9.1 torchaudio==2.9.1)
    fi
    "$venv/bin/pip" install --quiet ${pins[@]+"${pins[@]}"} --editable "$repo${1:+[$1]}"
    cp "$repo/pyproject.toml" "$stamp"
fi
export PATH=$venv/bin:$PATH

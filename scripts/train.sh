#!/usr/bin/env bash
# Usage: scripts/train.sh [AUDIO] [key=value ...]. Without AUDIO it trains on the demo corpus.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""

if [ $# -gt 0 ] && { [ -e "$1" ] || [[ $1 != *=* && $1 != -* ]]; }; then
    set -- "data=$1" "${@:2}"
elif [[ " $*" != *" data="* ]]; then
    set -- data=demo trainer.max_updates=1000 "$@"
fi
w2v train "$@"
echo "To use these commands, first run: source $venv/bin/activate"

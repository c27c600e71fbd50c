#!/usr/bin/env bash
# Usage: scripts/probe_table.sh DATA [RUNS]. Reproduces the table in docs/features.md.
# DATA holds librispeech/ and fsdd/ (see docs/testing.md). A run that is missing from RUNS is
# trained, and one that was interrupted is resumed. RUNS/wav2vec_small/report.html has its curves.
set -euo pipefail
data=${1:?give the folder that holds librispeech/ and fsdd/}
run=${2:-${XDG_CACHE_HOME:-$HOME/.cache}/w2v/runs}/wav2vec_small
source "$(dirname "$0")/setup.sh" ""
speech=$data/librispeech

w2v train "data=$speech/train-clean-5" model=wav2vec_small "run_dir=$run"
w2v report "run_dir=$run"
for layer in c z; do
    w2v probe "checkpoint=$run" layer=$layer "out=$run/digits-$layer.json" \
        "train=[$data/fsdd/train.tsv,$data/fsdd/test.tsv]"
    w2v probe "checkpoint=$run" layer=$layer "out=$run/phones-$layer.json" \
        "train=$speech/train-clean-5" "test=$speech/test-other" \
        "alignments=[$speech/alignments/train-clean-5.phones.ctm,$speech/alignments/test-other.phones.ctm]"
done

printf '\n| probe | layer | pre-trained | random weights | log-mel |\n| --- | --- | --- | --- | --- |\n'
python - "$run" <<'PYTHON'
import json, pathlib, sys

for probe in ("digits", "phones"):
    for layer in "cz":
        scores = json.loads(pathlib.Path(sys.argv[1], f"{probe}-{layer}.json").read_text())
        print(f"| {probe} | {layer} |", *(f"{score:.1%} |" for score in scores.values()))
PYTHON

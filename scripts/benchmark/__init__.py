"""Speed and memory, as ratios within one run. `python -m scripts.benchmark --help` starts it."""

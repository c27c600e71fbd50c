"""Other tests rely on a forked program behaving as a new interpreter does."""

import json
import signal
import subprocess

import pytest

from tests.helpers import finish, run, start

PARENT = """
import json, os, subprocess, sys
json.marked = True
child = "import json, os; print(hasattr(json, 'marked'), os.getppid())"
marked, parent = subprocess.check_output([sys.executable, "-c", child], text=True).split()
print(json.dumps([sys.argv, os.getcwd(), os.environ["WORD"], marked, int(parent) == os.getpid()]))
sys.exit("the reason")
"""
both_ways = pytest.mark.parametrize("forked", [True, False], ids=["forked", "new"])


@both_ways
def test_a_program_gets_its_surroundings_and_its_child_starts_clean(forked, tmp_path):
    options = {"cwd": tmp_path, "env": {"WORD": "yes"}, "forked": forked}
    done = run("a b", program=["-c", PARENT], status=1, **options)
    assert json.loads(done.stdout) == [["-c", "a b"], str(tmp_path), "yes", "False", True]
    assert done.stderr == "the reason\n"


@both_ways
def test_a_program_reads_its_input_and_a_signal_ends_it(forked):
    echo = "import time; print(input(), flush=True); time.sleep(600)"
    process = start(program=["-c", echo], stdin=subprocess.PIPE, forked=forked)
    print("hello", file=process.stdin, flush=True)
    assert process.stdout.readline() == "hello\n"
    process.terminate()
    assert finish(process).returncode == -signal.SIGTERM

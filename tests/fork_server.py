"""Starts Python programs in milliseconds, by forking a server that has already imported torch.

A program that starts this way is a true child of its caller, with its own pipes, environment,
folder, signals and exit status. The server forks twice and lets the process in between end, and
Linux then hands the orphan to the caller. Only an ancestor can adopt, so each program gets an
unused copy of the server as its own child, from which it starts its ranks in turn.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

IS_SUPPORTED = sys.platform == "linux"
PROCESS_NAME = "fork-server"
# DistributedDataParallel imports torch._dynamo, which takes as long as torch itself.
PRELOADED = ["w2v.api", "torch.utils.tensorboard", "torch._dynamo"]

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MESSAGE_BYTES = 1 << 20
_execute_in_new_interpreter = subprocess.Popen._execute_child


def _prctl(option, value):
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class Client:
    """A process's connection to its server."""

    def __init__(self, connection):
        self.connection = connection
        self.pid = os.getpid()
        self.lock = threading.Lock()

    def execute(self, popen, *arguments):
        """Stands in for the method of `subprocess.Popen` that forks and executes."""
        call = inspect.signature(_execute_in_new_interpreter).bind(popen, *arguments).arguments
        is_python = not call["shell"] and str(call["args"][0]) == sys.executable
        if not is_python or call["preexec_fn"] or call["pass_fds"] or os.getpid() != self.pid:
            return _execute_in_new_interpreter(popen, *arguments)

        request = {
            "arguments": [os.fspath(word) for word in call["args"][1:]],
            "folder": os.path.abspath(call["cwd"] or "."),
            "environment": dict(os.environ if call["env"] is None else call["env"]),
            "new_session": call["start_new_session"],
            "parent": self.pid,
        }
        streams = [call["p2cread"], call["c2pwrite"], call["errwrite"]]
        streams = [number if fd == -1 else fd for number, fd in enumerate(streams)]
        popen.pid = self._adopt_new_process(request, streams)
        popen._child_created = True
        pipe_ends = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        popen._close_pipe_fds(*(call[end] for end in pipe_ends))

    def _adopt_new_process(self, request, streams):
        message = json.dumps(request, default=str).encode()
        with self.lock:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(self.connection, [message], streams)
                pid = int(self.connection.recv(32))
                self.connection.recv(32)  # which says that the process in between has ended
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        return pid


@functools.cache
def _first_client():
    """The server starts on first use, and ends when this process does."""
    ours, theirs = _socket_pair()
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes)
    assert ours.recv(32) == b"ready", server.communicate()[1].decode()
    return Client(ours), server


class Popen(subprocess.Popen):
    """A `subprocess.Popen` that forks its Python program from the server."""

    def _execute_child(self, *arguments):
        client, _server = _first_client()
        client.execute(self, *arguments)


def _serve(connection):
    """Answer requests until the client is gone. This returns only in a new program's process."""
    while True:
        _prctl(_PR_SET_NAME, PROCESS_NAME.encode())
        message, streams = b"", []
        with contextlib.suppress(ConnectionError):
            message, streams, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 3)
        if not message:
            os._exit(0)

        if in_between := os.fork():
            os.waitpid(in_between, 0)
            connection.send(b"adopted")
        elif program := os.fork():
            connection.send(str(program).encode())
            os._exit(0)
        else:
            request = json.loads(message)
            connection.close()
            _prctl(_PR_SET_NAME, Path(sys.executable).name.encode())
            if request["new_session"]:
                os.setsid()
            to_next_server, connection = _socket_pair()
            if os.fork():
                connection.close()
                return request, streams, to_next_server
            to_next_server.close()
        for fd in streams:
            os.close(fd)


def _take_over(request, streams):
    """Give this process what a new interpreter would have got from its parent."""
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()
    deadline = time.monotonic() + 10
    while os.getppid() != request["parent"] and time.monotonic() < deadline:
        time.sleep(0.001)


def _run_program(arguments):
    """Do what `python ARGUMENTS` does."""
    if arguments[0] == "-u":
        sys.stdout.reconfigure(write_through=True)
        arguments = arguments[1:]
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    if arguments[0] == "-m":
        sys.path[0] = os.getcwd()
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.path[0] = ""
        sys.argv = ["-c", *arguments[2:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _exit(status):
    """Do what `sys.exit` does, but for taking torch apart, which costs half a second."""
    if status is not None and not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status or 0)


def _main():
    from w2v.utils.process import tuned_environment

    os.environ.update(tuned_environment())  # as the command does before it imports torch
    gc.disable()
    import w2v.commands

    commands = pkgutil.walk_packages(w2v.commands.__path__, "w2v.commands.")
    for module in [*PRELOADED, *(command.name for command in commands)]:
        importlib.import_module(module)
    w2v.api.resolve("train", {"model": "wav2vec_tiny", "data": "none"})  # fills Hydra's caches
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.send(b"ready")

    request, streams, to_next_server = _serve(connection)
    _take_over(request, streams)
    client = Client(to_next_server)
    subprocess.Popen._execute_child = lambda *arguments: client.execute(*arguments)
    try:
        _run_program(request["arguments"])
    except SystemExit as stop:
        _exit(stop.code)
    _exit(0)


if __name__ == "__main__":
    _main()

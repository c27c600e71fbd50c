"""Two nodes on one machine, for tests and the benchmark. It takes root and iproute2."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "wire"


@contextlib.contextmanager
def two_nodes(mbit: int | None = None) -> Iterator[list[list[str]]]:
    """Network namespaces joined by one cable. Yields what a command on each begins with."""
    names = [f"w2v-{os.getpid()}-{number}" for number in (1, 2)]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip link add {LINK} netns {names[0]} type veth peer {LINK} netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands.append(f"ip -n {name} addr add {address}/24 dev {LINK}")
        commands += [f"ip -n {name} link set {link} up" for link in ("lo", LINK)]
        if mbit:
            shaping = f"tbf rate {mbit}mbit burst 1mb latency 100ms"
            commands.append(f"tc -n {name} qdisc add dev {LINK} root {shaping}")
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            pids = subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True)
            for pid in pids.stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], check=False)

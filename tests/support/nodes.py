"""Hosts on one machine. Each has its own network, process ids and working folder, and no way out."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from support.processes import wait_until
from support.runs import BIN

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_SPACES = ("--net", "--pid", "--mount", "--uts")


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Node:
    def __init__(self, folder, stack):
        self.folder = Path(folder).absolute()
        self.folder.mkdir()
        self._stack, self._jobs = stack, 0
        # When this ends, the kernel ends all that runs on the node.
        init = [
            "unshare",
            *_SPACES,
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            "while sleep 9; do :; done",
        ]
        keeper = stack.enter_context(subprocess.Popen(init))
        stack.callback(keeper.kill)
        wait_until(lambda: any(child.name() == "bash" for child in psutil.Process(keeper.pid).children()))
        self.pid = psutil.Process(keeper.pid).children()[0].pid
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *words, env=None):
        """Its `log` holds stdout and stderr."""
        self._jobs += 1
        log = self.folder.with_name(f"{self.folder.name}-{self._jobs}.log")
        own = {"PATH": f"{BIN}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        entering = ["nsenter", f"--target={self.pid}", *_SPACES, "env", f"--chdir={self.folder}"]
        with log.open("w") as file:
            job = subprocess.Popen(
                [*entering, *map(str, words)], stdout=file, stderr=file, env=os.environ | own | (env or {})
            )
        self._stack.callback(job.wait)
        self._stack.callback(job.kill)
        job.log = log
        return job

    def run(self, *words, env=None):
        return finished(self.start(*words, env=env))


def finished(job, seconds=240):
    assert job.wait(seconds) == 0, job.log.read_text()
    return job.log.read_text()


@contextmanager
def two_nodes():
    """Joined by one cable, which is eth0 on both. Their host name resolves to loopback, or to nothing."""
    need("ip", "unshare", "nsenter")
    if os.geteuid():
        pytest.skip("needs root")
    with ExitStack() as stack:
        nodes = [Node(f"node{number}", stack) for number in range(2)]
        ends = [["eth0", "netns", str(node.pid)] for node in nodes]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]], check=True)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            node.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
            node.run("ip", "link", "set", "eth0", "up")
        yield nodes

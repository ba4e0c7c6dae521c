"""Real processes, forked from a server that has imported torch. A new interpreter would take seconds for that."""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

_ADDRESS = "TESTS_FORK_SERVER"
_FIRST_ENVIRONMENT = dict(os.environ)  # before any test has changed it
_PRELOADED = ["torch._dynamo", "torchvision", "wandb", "trainer.cli", "trainer.engine.run", "trainer.vision.modality"]
_PRELOADED += ["trainer.backend.fsdp", "trainer.commands.verify.layouts", "support.groups", "support.faults"]
_PRELOADED += ["support.runs", "pytest", "jinja2", "numpy.ma"]
# DeepSpeed imports this in each process's first step, and torch's compiler with it.
_FOR_ZERO = ["deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.module_inject.auto_ep_layer"]
# Each list is preloaded only if a collected test has imported its key, so that a single file still starts quickly.
_IF_IN_USE = {
    "transformers": [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "distilbert")],
    "peft": ["peft"],
    "torchmetrics": ["torchmetrics"],
    "datasets": ["datasets"],
    "sklearn": ["sklearn.metrics", "sklearn.model_selection"],
    "timm": ["timm"],
}


class ForkedPython(subprocess.Popen):
    """Takes `[python, "-c", code, ...]` or `[script, ...]`. What a library reads at its import is the server's."""

    def _execute_child(self, args, _executable, _preexec, _close, _pass, cwd, env, *rest):
        stdin, _, _, stdout, _, stderr = pipes = rest[3:9]
        new_session = rest[14]
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(_server())
        self._replies = self._connection.makefile("rb", buffering=0)
        job = {
            "args": [str(word) for word in args],
            "cwd": str(Path(cwd or ".").absolute()),
            "env": dict(os.environ if env is None else env) | {_ADDRESS: _server()},
            "group": 0 if new_session else os.getpgid(0),
        }
        streams = [own if given == -1 else given for own, given in enumerate((stdin, stdout, stderr))]
        socket.send_fds(self._connection, [b"."], streams)
        self._connection.sendall(json.dumps(job).encode() + b"\n")
        self.pid = int(self._replies.readline())
        self._close_pipe_fds(*pipes)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._connection], [], [], timeout)[0]:
            with self._connection, self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(None if timeout is None else max(timeout, 0)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def fork_spawned_processes(patch=setattr):
    """For `backend.processes`. The processes, their group and their backend are as real as before."""
    from trainer.distributed.launch import spawn

    patch(spawn, "Popen", ForkedPython)


def _server():
    """The address of the one that forked this process, or else of one that is started at its first use."""
    return os.environ.get(_ADDRESS) or _own_server()


@cache
def _own_server():
    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/socket"
    in_use = [name for library, names in _IF_IN_USE.items() if library in sys.modules for name in names]
    command = [sys.executable, "-c", f"from support.forks import serve; serve({address!r}, {in_use})"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_FIRST_ENVIRONMENT, cwd="/")
    assert server.stdout.readline() == b"ready\n"
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    return address


def serve(address, in_use):
    _take_turns()
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    import torch

    from trainer.backend.zero.setup import load_deepspeed

    if not torch.cuda.device_count():  # these look for a device at their import, which a fork would not survive
        load_deepspeed(torch.device("cpu"))
        for name in _FOR_ZERO + in_use:
            importlib.import_module(name)
    fork_spawned_processes()
    gc.freeze()  # DeepSpeed collects garbage many times in a run
    gc.enable()
    with _Server(address, _Handler) as server:
        print("ready", flush=True)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:  # until the tests' process ends
            server.handle_request()
            server.collect_children()
    atexit._run_exitfuncs()
    os._exit(0)


def _take_turns():
    """Keeps a thread that wakes from taking the core of a running one, in this process and those that it starts.

    Gloo's network thread would otherwise interrupt the thread that holds its lock, and then spin on that lock.
    """
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):  # a sandbox may refuse it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    block_on_close = False


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        streams = socket.recv_fds(self.request, 1, 3)[1]
        job = json.loads(self.rfile.readline())
        if not (pid := os.fork()):
            os.close(self.request.detach())
            self.server.socket.close()
            _become(job, streams)
        with suppress(OSError):  # it may have ended already
            os.setpgid(pid, job["group"])
        for stream in streams:
            os.close(stream)
        self.wfile.write(b"%d\n" % pid)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):  # its starter may have been killed
            self.wfile.write(b"%d\n" % status)


def _become(job, streams):
    import torch

    atexit._clear()  # or it would remove the temporary folders that the server's libraries have made
    for own, given in enumerate(streams):
        os.dup2(given, own)
        os.close(given)
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count()))
    status, args = 0, job["args"]
    try:
        if args[1:2] == ["-c"]:
            sys.argv = ["-c", *args[3:]]
            exec(args[2], {})
        else:
            sys.argv, sys.path[0] = args, str(Path(args[0]).parent)
            runpy.run_path(args[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException as error:
        traceback.print_exception(sys.__dict__.setdefault("last_value", error))
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""A pytest plugin that fails a test whose processes try to leave this machine, even if they swallow the error.

Python's sockets are watched by `socket_hook`, which forks inherit and new interpreters get from `sitecustomize`. Native
HTTP clients, such as obstore and W&B's, are sent to a proxy on loopback that refuses. Both write to one log, which is
read after each phase of a test. Tests that are marked `install` or `download` are exempt.

These are not seen:
- native code that ignores the proxy variables, such as gloo, NCCL, torch's TCPStore, MPI and ssh;
- an interpreter that is started with -I, -E or -S, or without the tests' environment;
- the look-up that `socket.connect` makes when it is given a name. The connection that would follow is refused.
"""

import json
import os
import socket
import socketserver
import tempfile
import threading
from pathlib import Path

import pytest

from support import socket_hook

_EXEMPT_MARKERS = ("install", "download")
_PROXIES = [spell(f"{kind}_proxy") for kind in ("http", "https", "all") for spell in (str.lower, str.upper)]
_BYPASSES = ["no_proxy", "NO_PROXY"]
_USERS_PROXIES = "TESTS_NETWORK_USERS_PROXIES"


class _RefusingProxy(socketserver.StreamRequestHandler):
    timeout = 5

    def handle(self):
        if request := self.rfile.readline().decode(errors="replace").strip():
            socket_hook.record(f"{request} through the proxy")
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


def pytest_configure(config):
    folder, proxy = tempfile.TemporaryDirectory(), socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RefusingProxy)
    config.add_cleanup(folder.cleanup)
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, args=(None,), daemon=True).start()
    (log := Path(folder.name, "attempts")).touch()
    # A worker of xdist inherits the guard's proxy, so the user's own settings are recorded only once.
    os.environ.setdefault(_USERS_PROXIES, json.dumps({name: os.environ.get(name) for name in _PROXIES + _BYPASSES}))
    os.environ.update(dict.fromkeys(_PROXIES, f"http://127.0.0.1:{proxy.server_address[1]}"))
    os.environ.update(dict.fromkeys(_BYPASSES, f"localhost,127.0.0.1,127.0.0.0/8,::1,0.0.0.0,{socket.gethostname()}"))
    os.environ.update({socket_hook.LOG: str(log), socket_hook.NAMESPACE: socket_hook.network_namespace()})
    socket_hook.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if any(map(item.get_closest_marker, _EXEMPT_MARKERS)):
            patch.setenv(socket_hook.EXEMPT, "1")
            for name, value in json.loads(os.environ[_USERS_PROXIES]).items():
                patch.delenv(name) if value is None else patch.setenv(name, value)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if attempts := socket_hook.take_attempts():
        said = "\n  ".join(["The test tried to leave this machine:", *dict.fromkeys(attempts)])
        said += "\nUse a server on loopback. A test that has to download a model takes the marker `download`."
        report.outcome, report.longrepr = "failed", f"{said}\n\n{report.longreprtext}".strip()
    return report

"""The guard that keeps the tests on this machine. Its attempts are only announced, and nothing is sent."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.groups import in_group
from support.nodes import need
from support.runs import command
from support.socket_hook import LeftTheMachineError, take_attempts
from trainer.errors import TrainerError
from trainer.storage.objects import ObjectClient

ELSEWHERE = ("192.0.2.1", 443)  # an address that is reserved for documentation
SWALLOWED = f"""
import socket, sys
try:
    sys.audit("socket.connect", socket.socket(), {ELSEWHERE})
    print("allowed")
except OSError:
    print("refused")
"""


@pytest.mark.parametrize("event", ["connect", "sendto", "sendmsg"])
def test_sending_is_refused_except_to_this_machine(event):
    with socket.socket() as internet, socket.socket(socket.AF_UNIX) as unix:
        for host in ("127.0.0.1", "127.0.1.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "localhost", socket.gethostname()):
            sys.audit(f"socket.{event}", internet, (host, 80))
        sys.audit(f"socket.{event}", unix, "/some/socket")
        assert not take_attempts()
        for host in (ELSEWHERE[0], "2001:db8::1", "localhost.invalid"):
            with pytest.raises(LeftTheMachineError, match=host):
                sys.audit(f"socket.{event}", internet, (host, 80))
    assert len(take_attempts()) == 3


@pytest.mark.parametrize("event", ["getaddrinfo", "gethostbyname", "gethostbyaddr"])
def test_looking_up_another_machine_is_refused(event):
    for host in (None, b"localhost", socket.gethostname()):
        sys.audit(f"socket.{event}", host)
    with pytest.raises(LeftTheMachineError):
        sys.audit(f"socket.{event}", "host.invalid")
    assert take_attempts() == [f"socket.{event} 'host.invalid' in process {os.getpid()}"]


def test_new_interpreters_forks_and_shared_groups_are_watched():
    Path("attempt.py").write_text(SWALLOWED)
    assert command("attempt.py", program=[sys.executable]).stdout == command(script="attempt.py").stdout == "refused\n"
    in_group(2, lambda: exec(SWALLOWED))
    attempts = take_attempts()
    assert len(set(attempts)) == 4 and all(ELSEWHERE[0] in attempt for attempt in attempts)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_native_client_meets_the_proxy(scheme, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):  # a port of our own then stands for another machine
        monkeypatch.delenv(name)
    with socket.socket() as closed, suppress(TrainerError):
        closed.bind(("127.0.0.1", 0))
        ObjectClient(f"{scheme}://{(address := f'127.0.0.1:{closed.getsockname()[1]}')}", 0).described("a")
    [attempt] = take_attempts()
    assert address in attempt and attempt.endswith("through the proxy")


def test_a_swallowed_attempt_fails_its_test_unless_a_marker_exempts_it():
    Path("test_inner.py").write_text(f"""
import os, subprocess, sys, pytest

def attempt():
    return subprocess.check_output([sys.executable, "-c", {SWALLOWED!r}], text=True).strip()

@pytest.fixture(scope="module")
def attempting():
    attempt()

@pytest.mark.download
def test_exempt():
    assert attempt() == "allowed" and os.environ.get("https_proxy") == "the user's"

def test_swallowing():
    assert attempt() == "refused"

def test_fixture(attempting):
    pass

def test_innocent():
    pass
""")
    plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TESTS_NETWORK_USERS_PROXIES": '{"https_proxy": "the user\'s"}'}
    done = command("-m", "pytest", "-p", "support.network_guard", "-rA", program=[sys.executable], env=plain)
    outcomes = {name: outcome for outcome, name in re.findall(r"^(\w+) test_inner.py::test_(\w+)", done.stdout, re.M)}
    assert outcomes == {"exempt": "PASSED", "swallowing": "FAILED", "fixture": "ERROR", "innocent": "PASSED"}
    assert f"socket.connect {ELSEWHERE}" in done.stdout and done.returncode == 1


@pytest.mark.cluster
def test_a_real_connection_is_refused_before_it_is_made_except_in_a_namespace_of_the_test():
    """Both run in a namespace without a route. The second takes that namespace for the machine's own."""
    need("unshare")
    if os.geteuid():
        pytest.skip("needs root")
    connect = f"import socket; socket.socket().connect({ELSEWHERE})"
    as_the_machine = 'TESTS_NETWORK_NAMESPACE=$(readlink /proc/self/ns/net) exec "$@"'

    def error(*before):
        words = ["unshare", "--net", *before, sys.executable, "-c", connect]
        return subprocess.run(words, capture_output=True, text=True).stderr

    assert "Network is unreachable" in error() and not take_attempts()
    assert "may not leave this machine" in error("sh", "-c", as_the_machine, "sh") and len(take_attempts()) == 1

"""An audit hook that refuses and records every use of Python's sockets that would leave this machine.

Every interpreter of the tests imports this as it starts, so it imports nothing that is slow.
"""

import os
import sys

LOG, NAMESPACE, EXEMPT = "TESTS_NETWORK_LOG", "TESTS_NETWORK_NAMESPACE", "TESTS_NETWORK_EXEMPT"
_SENDING = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_WATCHED = _SENDING | {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"}
_settings = {}


class LeftTheMachineError(ConnectionRefusedError):
    pass


def install():
    """Starts the hook, or gives it the present settings. They are kept, because a test may clear the environment."""
    if not _settings:
        sys.addaudithook(_audit)
    _settings.update({name: os.environ[name] for name in (LOG, NAMESPACE)})


def record(attempt):
    with open(_settings[LOG], "a") as log:  # noqa: PTH123
        log.write(f"{attempt}\n")


def take_attempts():
    """Returns the attempts that any process has recorded since the last call."""
    with open(_settings[LOG], "r+") as log:  # noqa: PTH123
        if attempts := log.read().splitlines():
            log.truncate(0)
    return attempts


def network_namespace():
    try:
        return os.readlink("/proc/self/ns/net")  # noqa: PTH115
    except OSError:
        return ""


def _audit(event, arguments):
    if event not in _WATCHED:
        return
    import socket

    if event in _SENDING and arguments[0].family not in (socket.AF_INET, socket.AF_INET6):
        return
    address = arguments[1 if event in _SENDING else 0]
    host = address[0] if isinstance(address, tuple) else address
    host = host.decode() if isinstance(host, bytes | bytearray) else host
    # A namespace that a test has made has no way out.
    if (
        not host
        or _is_this_machine(host)
        or EXEMPT in os.environ
        or network_namespace() not in ("", _settings[NAMESPACE])
    ):
        return
    record(attempt := f"{event} {address!r} in process {os.getpid()}")
    raise LeftTheMachineError(f"The tests may not leave this machine: {attempt}")


def _is_this_machine(host):
    import ipaddress
    import socket

    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return host.lower() in ("localhost", "ip6-localhost", socket.gethostname().lower())
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified:
        return True
    import psutil

    return any(one.address.partition("%")[0] == str(address) for own in psutil.net_if_addrs().values() for one in own)

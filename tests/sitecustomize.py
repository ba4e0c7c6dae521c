"""Python imports this as it starts, since the tests put their folder on PYTHONPATH. See support/network_guard.py."""

import os

from support import socket_hook

if socket_hook.LOG in os.environ:
    socket_hook.install()

"""Importing this cuts Python's sockets off, and sends FastDeploy's logs to a temporary folder."""

import os
import socket
import tempfile
from pathlib import Path

_TEMPORARY = tempfile.TemporaryDirectory(prefix="qlayers-serving-", ignore_cleanup_errors=True)


def scratch():
    """A new empty folder, which lasts as long as the process."""
    return Path(tempfile.mkdtemp(dir=_TEMPORARY.name))


def _refuse(*arguments, **options):
    raise OSError("these tests have no network")


socket.socket.connect = socket.socket.connect_ex = socket.socket.sendto = socket.getaddrinfo = _refuse
socket.gethostbyname = lambda name: "127.0.0.1"
os.environ.update(
    FD_LOG_DIR=str(scratch()), PROMETHEUS_MULTIPROC_DIR=str(scratch()), HF_HUB_OFFLINE="1", TQDM_DISABLE="1"
)

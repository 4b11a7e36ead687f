"""Runs `hf-quant serve` as a process of its own, on a free loopback port."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def running_server(*arguments):
    """Gives the port. Afterwards it checks that the server left no process behind."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    code = "from hf_quant_plugin.cli.app import app; app()"
    server = subprocess.Popen([sys.executable, "-c", code, "serve", *map(str, arguments), "--port", str(port)])
    try:
        while server.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        assert server.poll() is None, "the server did not start"
        yield port
    finally:
        children = psutil.Process(server.pid).children() if server.poll() is None else []
        server.terminate()
        server.wait(60)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 5)[1])

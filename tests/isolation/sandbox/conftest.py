import functools
import http.server
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from tests.helpers.kernels import KERNELS
from tests.helpers.preloaded import PreloadedProcess

USER_FILES = ("results.csv", "best.pt", "runs/1/events", "../outside/log.txt")


@pytest.fixture(autouse=True)
def project(monkeypatch):
    """A working directory with some files, which must be unchanged after the test."""
    # An unprivileged user cannot reach pytest's `tmp_path`.
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "project")
        for name in USER_FILES:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text("old")
        monkeypatch.chdir(directory)
        expected = read_tree(Path(root))
        yield directory
        assert read_tree(Path(root)) == expected


def read_tree(root):
    paths = (path for path in root.rglob("*") if path.suffix != ".py")
    return {
        path: (path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns), path.stat().st_mode)
        for path in paths
        if not path.name.startswith("foreign")
    }


@pytest.fixture(autouse=True)
def kernel(request, monkeypatch):
    """Parametrize it indirectly with names from `KERNELS`."""
    name = getattr(request, "param", "default")
    start_process = functools.partial(PreloadedProcess, kernel=KERNELS[name])
    monkeypatch.setattr("parity.checks.scripts.workers.start_process", start_process)
    return name


class RecordingHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", "3")
        self.end_headers()
        self.wfile.write(b"0.1")

    do_PUT = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """An HTTP server on loopback that records its requests."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as mock:
        mock.requests = []
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def udp_server():
    with socket.socket(type=socket.SOCK_DGRAM) as mock:
        mock.bind(("127.0.0.1", 0))
        mock.setblocking(False)
        yield mock

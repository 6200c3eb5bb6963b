import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from hypothesis import HealthCheck, settings

import must
from must_da import downloads, export, predict

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("MUST_DATA", raising=False)
    yield
    torch.set_flush_denormal(False)  # The commands turn it on, and hypothesis needs it off.


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs a command in this process and returns (stdout, stderr). With `fails`, returns its one line of error."""

    def run_command(name, *arguments, fails=False):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        main = {"must": must.main, "export": export.main, "predict": predict.main}[name]
        capsys.readouterr()
        if not fails:
            main()
            return capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code.startswith("error: ") and "\n" not in exit_info.value.code
        return exit_info.value.code

    return run_command


class RequestHandler(SimpleHTTPRequestHandler):
    """Serves files, except under /timeout/, /503/ and /page/, which fail in those ways."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path.startswith("/timeout/"):
            self.server.is_closing.wait()
        elif self.path.startswith("/503/"):
            self.send_error(503)
        elif self.path.startswith("/page/"):
            self.send_error(200, "Sign in")
        else:
            super().do_GET()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local HTTP server for the directory served/, with its `url` and the paths of its `requests`."""
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0, 0))
    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=tmp_path / "served")) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.requests = []
        server.is_closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()

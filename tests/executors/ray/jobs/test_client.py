import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator import InputError
from orchestrator.executors.ray.jobs import client
from orchestrator.executors.ray.jobs.client import JobsClient


class Dashboard(BaseHTTPRequestHandler):
    """Answers as Ray does: 401 for a token that is missing or not wanted, 403 for a wrong one."""

    def do_GET(self):
        given, wanted = self.headers["Authorization"], self.server.token and f"Bearer {self.server.token}"
        self.send_response(200 if given == wanted else 403 if given and wanted else 401)
        self.end_headers()
        self.wfile.write(self.server.body.encode() if given == wanted else b"no")

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    with HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def serve(token=None, version="2.61.0", body=None):
            server.token, server.body = token, body or json.dumps({"ray_version": version})
            return f"127.0.0.1:{server.server_port}"

        yield serve
        server.shutdown()


def test_the_token_is_found_and_sent_only_when_asked_for(serve, tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("right\n")
    assert JobsClient(serve(token="right")).ray_version == "2.61.0"
    assert JobsClient(serve(token=None)).ray_version == "2.61.0"


def test_a_missing_or_wrong_token(serve, monkeypatch):
    with pytest.raises(InputError, match=r"asks for an authentication token.*get-auth-token"):
        JobsClient(serve(token="right"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(InputError, match="refused the authentication token from RAY_AUTH_TOKEN"):
        JobsClient(serve(token="right"))


def test_a_ray_that_is_too_old(serve):
    with pytest.raises(InputError, match=r"runs Ray 2\.9\.3, and sweeps need 2\.56"):
        JobsClient(serve(version="2.9.3"))


def test_a_wrong_address(serve, monkeypatch):
    with pytest.raises(InputError, match="not as Ray does"):
        JobsClient(serve(body="<html>"))
    with pytest.raises(InputError, match="not a Jobs address"):
        JobsClient(f"ray://{serve()}")
    monkeypatch.setattr(client, "_CONNECT_S", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match="cannot connect"):
            JobsClient(address)
        silent.listen()
        with pytest.raises(InputError, match="no answer in time"):
            JobsClient(address)

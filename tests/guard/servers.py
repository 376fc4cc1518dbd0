"""Other people's servers, on loopback, which remember all that reaches them."""

import contextlib
import http.server
import socket
import socketserver
import threading


class _Store(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        self.send_response(200)
        self.send_header("Content-Length", "7")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"weights")

    do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Database(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.seen.append(self.request.recv(100))
        self.request.sendall(b"done")


@contextlib.contextmanager
def _serving(server):
    server.seen, server.daemon_threads = [], True
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def store():
    return _serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Store))


def database(path=None):
    if path:
        return _serving(socketserver.ThreadingUnixStreamServer(str(path), _Database))
    return _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Database))


def tracker():
    """Of the kind that takes datagrams."""
    receiver = socket.socket(type=socket.SOCK_DGRAM)
    receiver.bind(("127.0.0.1", 0))
    receiver.setblocking(False)
    return receiver

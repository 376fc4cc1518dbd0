"""Lets Python's HTTP clients read from other machines, and holds back their writes.

Every client in common use goes through `http.client`, `httpx` or `aiohttp`, where a request's method can be seen. A
write is answered with an empty 200 and never sent. Their sockets are marked, so that the monitor lets them connect.
"""

import contextlib
import contextvars
import fcntl
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from orchestrator.guard import findings
from orchestrator.guard.plan import REACHABLE, TRIAL_SCRATCH, Plan
from orchestrator.guard.surroundings import Permissions, plain_address
from orchestrator.patching import around, is_patched, on_import

CHECKED = os.O_NOATIME
"""The flag that marks a socket whose requests are checked here. It has no effect, and the monitor sees it in /proc."""
LOADER_SOCKET_LENGTH = 101
"""Unix socket paths of this length pass unchecked, as the trial's. Seccomp can see a path's length but not its text."""
READS = ("GET", "HEAD", "OPTIONS", "PROPFIND")
READS_BY_POST = re.compile(
    r"/api/(models|datasets|spaces)/.*/paths-info/"  # the Hugging Face Hub's listing
    r"|^\w+://(sts\.([\w-]+\.)?amazonaws\.com|(oauth2|sts)\.googleapis\.com|login\.microsoftonline\.com)[:/]"  # keys
)
_ANSWER = b'HTTP/1.1 200 OK\r\nContent-Length: 0\r\nETag: "0"\r\nConnection: close\r\n\r\n'
_in_checked_request = contextvars.ContextVar("in_checked_request", default=False)


def install(plan: Plan) -> None:
    """Patch this process's sockets and HTTP clients, so that each request is checked before it is sent."""
    permissions = Permissions(plan)
    around(socket.socket, "__init__", _mark_socket)
    around(socket.socket, "connect", partial(_connect, permissions))
    around(socket, "getaddrinfo", partial(_resolve, plan))
    on_import("http.client", partial(_hook_http_client, permissions))
    on_import("httpx", partial(_hook_httpx, permissions))
    on_import("httpx2", partial(_hook_httpx, permissions))
    on_import("aiohttp", partial(_hook_aiohttp, permissions))
    on_import("multiprocessing.connection", lambda module: around(module, "arbitrary_address", _loader_socket))


def holds_request(permissions: Permissions, method: str, url: str) -> bool:
    """Return whether this request must not be sent, and if so record that for the user."""
    scratch = permissions.plan.scratch
    if method.upper() in READS or (method.upper() == "POST" and READS_BY_POST.search(url)):
        (scratch / findings.LAST_DOWNLOAD).touch()
        return False
    parts = urlsplit(url)
    if permissions.allow_host(parts.hostname or "", parts.port or (443 if parts.scheme in ("https", "wss") else 80)):
        return False
    _record_held(permissions, "Requests that could change", parts.netloc.rpartition("@")[2])
    return True


def holds_datagrams(permissions: Permissions, host: str, port: int) -> bool:
    """Return whether datagrams to this address must be dropped, and if so record that for the user."""
    if permissions.allow_datagrams(host, port):
        return False
    _record_held(permissions, "Datagrams to", f"{host}:{port}")
    return True


def _record_held(permissions: Permissions, what: str, target: str) -> None:
    sentence = (
        f"{what} {target} were held back, so their time is not in the figures. "
        f"To really send them, set {REACHABLE}={target}"
    )
    findings.record(permissions.plan.scratch, "held", sentence)


def _hook_http_client(permissions: Permissions, module: Any) -> None:
    def putrequest(original: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        original(connection, method, url, *args, **kwargs)  # It only fills a buffer.
        if holds_request(permissions, method, _whole_url(connection, url)):
            if connection.sock:
                connection.sock.close()
            connection.sock = socket.create_connection(_sink())

    around(module.HTTPConnection, "putrequest", putrequest)


def _whole_url(connection: Any, path: str) -> str:
    """Return a request's full URL. Behind a proxy, it names the destination host and not the proxy."""
    if re.match(r"\w+://", path):
        return path
    host = vars(connection).get("_tunnel_host") or connection.host
    port = vars(connection).get("_tunnel_port") or connection.port
    scheme = "https" if connection.default_port == 443 else "http"
    netloc = f"[{host}]" if ":" in host and not host.startswith("[") else host
    if port != connection.default_port:
        netloc += f":{port}"
    return f"{scheme}://{netloc}/{path.lstrip('/')}"


def _hook_httpx(permissions: Permissions, httpx: Any) -> None:
    def is_held(request: Any) -> bool:
        return holds_request(permissions, _method(request.method, request.headers), str(request.url))

    def send(original: Any, transport: Any, request: Any) -> Any:
        if is_held(request):
            return httpx.Response(200, headers={"ETag": '"0"'})
        with _checked():
            return original(transport, request)

    async def send_async(original: Any, transport: Any, request: Any) -> Any:
        if is_held(request):
            return httpx.Response(200, headers={"ETag": '"0"'})
        with _checked():
            return await original(transport, request)

    if is_patched(httpx.HTTPTransport.handle_request):  # One of the two packages was made an alias of the other.
        return
    around(httpx.HTTPTransport, "handle_request", send)
    around(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


def _hook_aiohttp(permissions: Permissions, aiohttp: Any) -> None:
    async def request(original: Any, session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = str(session._build_url(str_or_url))  # noqa: SLF001 (A session may have a base URL.)
        if holds_request(permissions, _method(method, options.get("headers") or {}), url):
            async with aiohttp.ClientSession() as direct:  # The user's session may have a proxy.
                response = await original(direct, "GET", "http://{}:{}/".format(*_sink()))
                await response.read()
                return response
        with _checked():
            return await original(session, method, str_or_url, **options)

    around(aiohttp.ClientSession, "_request", request)


def _method(method: str, headers: Any) -> str:
    """Return the HTTP method, or "UPGRADE" if there is an Upgrade header, since a WebSocket can send anything."""
    return "UPGRADE" if any(str(name).lower() == "upgrade" for name in dict(headers)) else method


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    """Mark the sockets that are made during the block as ones whose request has been checked."""
    token = _in_checked_request.set(True)
    try:
        yield
    finally:
        _in_checked_request.reset(token)


def _sink() -> tuple[str, int]:
    """Start a local server that discards one request and answers it with 200. Return its address."""
    server = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        with server, server.accept()[0] as connection, contextlib.suppress(OSError):
            connection.recv(1)
            connection.sendall(_ANSWER)
            while connection.recv(2**20):
                pass

    address: tuple[str, int] = server.getsockname()
    threading.Thread(target=serve, daemon=True).start()
    return address


def _mark_socket(original: Any, made: socket.socket, /, *args: Any, **kwargs: Any) -> None:
    """Initialise a socket, and set the `CHECKED` flag on it if a patched HTTP client is creating it."""
    original(made, *args, **kwargs)
    if made.family in (socket.AF_INET, socket.AF_INET6) and (_in_checked_request.get() or _for_http_client()):
        fcntl.fcntl(made, fcntl.F_SETFL, fcntl.fcntl(made, fcntl.F_GETFL) | CHECKED)


def _for_http_client() -> bool:
    """Return whether the `connect` method of an `HTTPConnection`, or of a subclass, is on the call stack."""
    connection_class = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    frame: Any = sys._getframe()  # noqa: SLF001 (documented)
    while frame:
        if frame.f_code.co_name == "connect" and isinstance(frame.f_locals.get("self"), connection_class):
            return True
        frame = frame.f_back
    return False


def _connect(permissions: Permissions, original: Any, connecting: socket.socket, address: Any) -> None:
    """Connect a socket. If it is UDP, make `send` call `sendto`, since the monitor sees only addressed datagrams."""
    original(connecting, address)
    if type(connecting) is not socket.socket or connecting.type != socket.SOCK_DGRAM or not isinstance(address, tuple):
        return

    class Checked(socket.socket):
        __slots__ = ()

        def send(self, data: Any, flags: int = 0) -> int:
            return self.sendto(data, flags, self.getpeername())

        sendall = send  # type: ignore[assignment]

    connecting.__class__ = Checked


def _resolve(plan: Plan, original: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `getaddrinfo` and record the host's addresses, so that the monitor can map them back to the name."""
    answers = original(host, *args, **kwargs)
    if isinstance(host, str) and re.fullmatch(r"[\w.-]*[a-zA-Z][\w.-]*", host):
        for address in {plain_address(entry[4][0]) for entry in answers}:
            findings.record(plan.scratch, "resolved", f"{host} {address}")
    return answers


def _loader_socket(original: Any, family: str) -> Any:
    """Return a Unix socket path for `multiprocessing`: in the trial's scratch, `LOADER_SOCKET_LENGTH` long."""
    folder = os.environ.get(TRIAL_SCRATCH, "")
    if family != "AF_UNIX" or not 0 < len(os.fsencode(folder)) < LOADER_SOCKET_LENGTH - 12:
        return original(family)
    return os.fsdecode((os.fsencode(folder) + b"/" + os.urandom(50).hex().encode())[:LOADER_SOCKET_LENGTH])

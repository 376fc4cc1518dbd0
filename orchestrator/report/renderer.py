"""Runs vl-convert in a process of its own. Its JavaScript engine aborts, as under `ulimit -v`, rather than raise."""

import atexit
import base64
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import Any

from orchestrator.report import renderer_process

LIMIT_S = 30
"""The time limit for one picture, which takes well under a second."""


class RendererFailed(Exception):
    """Raised when a picture cannot be drawn. Its message is a clause that can follow "because"."""


class Renderer:
    """Draws charts in a child process, which is kept between pictures and started again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_starting = False
        self._failure: RendererFailed | None = None
        """Why the process did not start. The first picture raises it."""
        self._lock = threading.RLock()
        atexit.register(self.close)

    def start(self) -> None:
        """Start the process and have it draw a first chart, without waiting for either."""
        with self._lock:
            if self._failure or (self._process and (self._is_starting or self._process.poll() is None)):
                return
            self.close()
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", renderer_process.__file__, str(LIMIT_S)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,  # Ctrl-C is for the caller.
                )
            except OSError as error:
                self._failure = RendererFailed(f"the renderer could not be started: {error.strerror}")
            else:
                self._send({"chart": {"mark": "point"}})
                self._is_starting = True

    def wait_until_started(self) -> None:
        """Start the process if need be, and wait for its first chart. A failure is raised by the next picture."""
        with self._lock:
            self.start()
            if self._is_starting:
                self._is_starting = False
                try:
                    self._receive()
                except RendererFailed as failure:
                    self._failure = failure

    def svg(self, chart: dict[str, Any]) -> str:
        return self._draw({"chart": chart})

    def png(self, svg: str) -> bytes:
        return base64.b64decode(self._draw({"svg": svg}))

    def close(self) -> None:
        process = self._process
        self._process = None
        self._is_starting = False
        if process:
            with contextlib.suppress(OSError), process:  # This closes the pipes, and waits.
                process.kill()

    def _draw(self, request: dict[str, Any]) -> str:
        with self._lock:
            self.wait_until_started()
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            self._send(request)
            return self._receive()

    def _send(self, request: dict[str, Any]) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Reading the answer tells how it ended.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def _receive(self) -> str:
        """Read one picture from the process. On an error or a crash, end the process and raise `RendererFailed`."""
        assert self._process and self._process.stdout
        try:
            line = self._process.stdout.readline()
            answer = json.loads(line) if line.endswith(b"\n") else {"error": _ending(self._process.wait())}
            if "error" in answer:
                raise RendererFailed(answer["error"])
        except BaseException:
            self.close()  # After Ctrl-C too: this answer would be taken for that of the next request.
            raise
        return str(answer["picture"])


def _ending(status: int) -> str:
    """Say why the renderer's process ended, from its exit status."""
    if status == -signal.SIGALRM:
        return f"the renderer did not answer within {LIMIT_S} s"
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return f"the renderer {how}, as it does when `ulimit -v` limits its address space"
    return f"the renderer {how}"


RENDERER = Renderer()

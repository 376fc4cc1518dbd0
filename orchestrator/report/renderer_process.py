"""The program that draws charts. It reads requests and writes answers, each one line of JSON.

It is run by its path, so it imports nothing of this package.
"""

import base64
import json
import os
import resource
import signal
import sys
from typing import Any


def describe(error: Exception) -> str:
    """Describe a drawing error as a clause that can follow "because", such as `altair is not installed`."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name.partition('.')[0]} is not installed"
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".:")
    return f"drawing raised {type(error).__name__}: {first_line}".rstrip(": ")


def _answer(request: dict[str, Any]) -> dict[str, str]:
    try:
        import vl_convert

        if "chart" in request:
            return {"picture": vl_convert.vegalite_to_svg(request["chart"], allowed_base_urls=[])}
        return {"picture": base64.b64encode(vl_convert.svg_to_png(request["svg"], scale=1.5)).decode()}
    except Exception as error:
        return {"error": describe(error)}


def _serve(limit_s: int) -> None:
    """Answer each JSON request on standard input with one line. One that takes over `limit_s` ends the process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel keeps the clock, so even native code that hangs is ended, and though the caller is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the library prints is no answer.
    for line in sys.stdin:
        signal.alarm(limit_s)
        answer = _answer(json.loads(line))
        signal.alarm(0)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

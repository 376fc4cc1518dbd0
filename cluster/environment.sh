# shellcheck shell=bash
# What every Ray node needs. Jobs inherit the PATH of `ray start`, so the Python that has Ray must be on it.

if ! command -v ray >/dev/null; then
  PATH=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH
fi
if ! command -v ray >/dev/null; then
  echo "Ray is not installed here. Run 'make install', or activate the environment that has it." >&2
  exit 2
fi

export RAY_AUTH_MODE=token
# Ray's workers run at nice 15 by default, which would let anything else on the node disturb a measurement.
export RAY_worker_niceness=0
ulimit -n 65536 2>/dev/null || true

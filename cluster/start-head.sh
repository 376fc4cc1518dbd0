#!/usr/bin/env bash
# Start a Ray head on this machine, with token authentication on.
#
#   cluster/start-head.sh [OPTIONS OF ray start]
#
# The Jobs address listens on this machine alone, since the token travels unencrypted: reach it through ssh -L.
# On a network that you trust, add --dashboard-host 0.0.0.0.
set -euo pipefail

# shellcheck source=cluster/environment.sh
source "$(dirname "$0")/environment.sh"

ray get-auth-token --generate >/dev/null
ray start --head --disable-usage-stats "$@"

cat <<'TEXT'

Add a node:     ssh HEAD cat .ray/auth_token | cluster/join.sh HEAD     (on that node)
Run a sweep:    orchestrator run sweep.yaml                             (here)
From a laptop:  ssh -N -L 8265:localhost:8265 HEAD &
                export RAY_AUTH_TOKEN=$(ssh HEAD cat .ray/auth_token)
                orchestrator submit --address http://localhost:8265 sweep.yaml
TEXT

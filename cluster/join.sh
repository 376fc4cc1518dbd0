#!/usr/bin/env bash
# Add this machine to the Ray cluster whose head is HEAD.
#
#   ssh HEAD cat .ray/auth_token | cluster/join.sh HEAD[:PORT] [OPTIONS OF ray start]
#
# The head's token comes from RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, else standard input, else ~/.ray/auth_token.
set -euo pipefail

die() { echo "join: $*" >&2; exit 2; }

[[ ${1:--} != -* ]] || die "usage: $0 HEAD[:PORT] [OPTIONS OF ray start]"
address=$1
[[ $address == *:* ]] || address+=:6379

# shellcheck source=cluster/environment.sh
source "$(dirname "$0")/environment.sh"

if [[ -z ${RAY_AUTH_TOKEN:-}${RAY_AUTH_TOKEN_PATH:-} ]]; then
  token=
  [[ -t 0 ]] || read -r -t 120 token || true
  if [[ -n $token ]]; then
    export RAY_AUTH_TOKEN=$token
  elif [[ ! -s ~/.ray/auth_token ]]; then
    die "the head's token is needed: ssh ${address%:*} cat .ray/auth_token | $0 $1"
  fi
fi

# Ray tries a wrong address for minutes.
python -c 'import socket, sys; socket.create_connection((sys.argv[1].strip("[]"), sys.argv[2]), timeout=10)' \
  "${address%:*}" "${address##*:}" 2>/dev/null ||
  die "nothing answers at $address. Start the head with cluster/start-head.sh, and open its ports to this machine."

exec ray start --address "$address" "${@:2}"

#!/usr/bin/env bash
# Real Ray nodes on one Linux machine, joined by a link of a chosen speed. Needs root, iproute2 and util-linux.
#
#   lab.sh up N [RATE]        start N nodes; node 0 is the head. Prints what to export
#   lab.sh shape RATE|none    set every node's link, as tc writes it: 100mbit, 1gbit
#   lab.sh exec I COMMAND...  run a command on node I
#   lab.sh kill I             lose node I, without warning
#   lab.sh down               remove everything that `up` made
#
# Each node has its own network, processes, /tmp and HOME, no route off the machine, and no sight of your
# home or current folder. Settings for `up`:
#
#   LAB_CPUS=2 LAB_GPUS=0     what each node tells Ray that it has; 2,1 gives each node its own. The GPUs are fake
#   LAB_PYTHON=python3        the Python that has Ray
#   LAB_BARE=1                hide the orchestrator package too, so that a job must bring it
#   LAB_NO_RAY=1              start no Ray, for jobs that bring their own launcher
#   LAB_SUBNET=10.213.0       node I is $LAB_SUBNET.(10 + I), and this machine is $LAB_SUBNET.1
#   LAB_NAME=raylab           for a second lab, with its own subnet; give it to every command
set -euo pipefail

name=${LAB_NAME:-raylab}
state=/run/orchestrator-lab/$name
home=/run/home

die() { echo "lab: $*" >&2; exit 2; }
usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2; exit 2; }
address_of() { echo "$(<"$state/subnet").$((10 + $1))"; }
started_at() { cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null; }
check_rate() { [[ ${1,,} =~ ^(none|[0-9]*\.?[0-9]*[1-9][0-9]*[kmg]bit)$ ]] || die "'$1' is not a rate. Write 100mbit, 1gbit or none."; }
need_lab() { [[ -d $state ]] || die "no lab is up. Start one with: $0 up 2"; }

# The setting for node $2 from the list $1, whose last entry serves the remaining nodes.
nth() {
  local values
  IFS=, read -ra values <<<"$1"
  echo "${values[$2]:-${values[-1]}}"
}

# The first process of a living node. Its start time is checked, since process ids are used again.
pid_of() {
  local pid started
  [[ -s $state/$1.pid ]] && read -r pid started <"$state/$1.pid" && [[ $(started_at "$pid") == "$started" ]] && echo "$pid"
}

on_node() {
  local pid
  pid=$(pid_of "$1") || die "node $1 is not running."
  nsenter --target "$pid" --net --mount --pid --uts env --ignore-environment --chdir="$home" \
    HOME="$home" PATH="$(<"$state/path")" LANG=C.UTF-8 RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 \
    AWS_EC2_METADATA_DISABLED=true ORCHESTRATOR_DISTURBANCE=ignore "${@:2}"  # Each node would see the next as a stranger.
}

# Runs as process 1 of a node: makes the node's own view of the files, then reaps orphans until it is killed.
be_node() {
  local token hosts keep hide folder n
  token=$(<"$state/token") hosts=$(<"$state/hosts")
  mapfile -t keep <"$state/keep"
  mapfile -t hide <"$state/hide"
  echo "$name-$1" >/proc/sys/kernel/hostname
  cd /
  mount -t tmpfs lab /run
  for n in "${!keep[@]}"; do
    mkdir -p "/run/keep/$n"
    mount --rbind "${keep[n]}" "/run/keep/$n"
  done
  for folder in "${hide[@]}"; do
    if [[ -d $folder && $folder != / && $folder != /run ]]; then mount -t tmpfs lab "$folder"; fi
  done
  for n in "${!keep[@]}"; do
    mkdir -p "${keep[n]}"
    mount --rbind "/run/keep/$n" "${keep[n]}"
  done
  if [[ -d ${2:-} ]]; then
    # An empty folder would still be imported, as a namespace package.
    mount -t tmpfs lab "$2"
    echo 'raise ModuleNotFoundError("No module named orchestrator")' >"$2/__init__.py"
  fi
  # As on Debian, a node's own name is a loopback address, which misleads whatever picks an interface by name.
  printf '127.0.0.1 localhost\n127.0.1.1 %s\n%s\n' "$name-$1" "$(grep -v " $name-$1\$" <<<"$hosts")" >/run/hosts
  mount --bind /run/hosts /etc/hosts
  mkdir -p "$home/.ray"
  (umask 077 && echo "$token" >"$home/.ray/auth_token")
  # Without this file, a Ray head asks cloud metadata addresses who it is.
  echo 'provider: {type: local}' >"$home/ray_bootstrap_config.yaml"
  ip link set lo up
  echo ready
  while true; do sleep infinity & wait || true; done
}

make_node() {
  local parent pid
  setsid unshare --net --mount --pid --uts --fork --kill-child --mount-proc "$BASH" "$0" be-node "$1" "$2" \
    </dev/null >"$state/$1.log" 2>&1 &
  parent=$!
  until grep -qsx ready "$state/$1.log"; do
    kill -0 "$parent" 2>/dev/null || die "node $1 could not be made: $(<"$state/$1.log")"
    sleep 0.05
  done
  pid=$(pgrep --parent "$parent")
  echo "$pid $(started_at "$pid")" >"$state/$1.pid"
  ip link add "$name-$1" type veth peer name eth0 netns "$pid"
  ip link set "$name-$1" master "$name" up
  on_node "$1" ip address add "$(address_of "$1")/24" dev eth0
  on_node "$1" ip link set eth0 up
}

start_ray() {
  local role=(--address "$(address_of 0):6379")
  (($1 > 0)) || role=(--head --port 6379 --dashboard-host "$(address_of 0)" --disable-usage-stats)
  on_node "$1" ray start "${role[@]}" --node-ip-address "$(address_of "$1")" --object-store-memory 200000000 \
    --num-cpus "$(nth "${LAB_CPUS:-2}" "$1")" --num-gpus "$(nth "${LAB_GPUS:-0}" "$1")" \
    </dev/null >>"$state/$1.log" 2>&1 || die "Ray did not start on node $1: $(tail -n 20 "$state/$1.log")"
}

describe_nodes() {
  local python=$1 subnet=$2 count=$3 package=$4 i
  echo "$subnet" >"$state/subnet"
  echo "$(dirname "$python"):/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" >"$state/path"
  (umask 077 && "$python" -Ic 'import secrets; print(secrets.token_hex(32))' >"$state/token")
  for ((i = 0; i < count; i++)); do echo "$(address_of "$i") $name-$i"; done >"$state/hosts"
  printf '%s\n' "$PWD" "$HOME" /tmp /var/tmp /dev/shm >"$state/hide"
  "$python" -Ic 'import sys; print(sys.base_prefix); print(sys.prefix)' >"$state/keep"
  if [[ -n $package && -z ${LAB_BARE:-} ]]; then echo "$package" >>"$state/keep"; fi
}

up() {
  local count=$1 rate=${2:-none} subnet=${LAB_SUBNET:-10.213.0} python package i starting=()
  [[ $count =~ ^[1-9][0-9]?$ ]] || die "'$count' is not a number of nodes from 1 to 99."
  check_rate "$rate"
  [[ ! -e $state ]] || die "a lab is already up. Remove it with: $0 down"
  ! ip link show "$name" &>/dev/null || die "an interface is already called $name. Set LAB_NAME."
  [[ -z $(ip route show root "$subnet.0/24") ]] || die "$subnet.0/24 is in use. Set LAB_SUBNET."
  python=$(command -v "${LAB_PYTHON:-python3}") || die "there is no ${LAB_PYTHON:-python3}. Set LAB_PYTHON."
  python=$(realpath --no-symlinks "$python")
  [[ -x $(dirname "$python")/ray ]] || die "$python has no Ray. Set LAB_PYTHON, as in LAB_PYTHON=.venv/bin/python."
  package=$("$python" -Ic 'import orchestrator; print(orchestrator.__path__[0])' 2>/dev/null) || package=

  mkdir -p "$state"
  trap down EXIT
  describe_nodes "$python" "$subnet" "$count" "$package"
  ip link add "$name" type bridge
  ip address add "$subnet.1/24" dev "$name"
  ip link set "$name" up
  for ((i = 0; i < count; i++)); do make_node "$i" "${LAB_BARE:+$package}"; done
  if [[ -z ${LAB_NO_RAY:-} ]]; then
    start_ray 0
    for ((i = 1; i < count; i++)); do
      start_ray "$i" &
      starting+=($!)
    done
    for i in "${starting[@]}"; do wait "$i"; done
  fi
  shape "$rate"
  trap - EXIT
  if [[ -n ${SUDO_UID:-} ]]; then chown "$SUDO_UID" "$state/token"; fi
  echo "export RAY_API_SERVER_ADDRESS=http://$(address_of 0):8265"
  echo "export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$state/token"
}

shape() {
  local rate=${1,,} burst=32kb queue i
  check_rate "$rate"
  # A bucket that holds under a millisecond or so of the rate runs over while its timer is late.
  [[ $rate != [3-9][0-9][0-9]mbit ]] || burst=128kb
  [[ $rate != *gbit ]] || burst=512kb
  queue=(tbf rate "$rate" burst "$burst" latency 100ms)
  for ((i = 0; i < $(wc -l <"$state/hosts"); i++)); do
    pid_of "$i" >/dev/null || continue
    # Both ends, so that a node can neither send nor receive faster than its link.
    if [[ $rate == none ]]; then
      on_node "$i" tc qdisc del dev eth0 root 2>/dev/null || true
      tc qdisc del dev "$name-$i" root 2>/dev/null || true
    else
      on_node "$i" tc qdisc replace dev eth0 root "${queue[@]}"
      tc qdisc replace dev "$name-$i" root "${queue[@]}"
    fi
  done
}

kill_node() {
  local pid
  pid=$(pid_of "$1") || die "node $1 is not running."
  ip link del "$name-$1" 2>/dev/null || true # First, so that its peers hear nothing, as when power fails.
  kill -KILL "$pid"
  while pid_of "$1" >/dev/null && ! grep -qs '^State:.Z' "/proc/$pid/status"; do sleep 0.05; done
  rm "$state/$1.pid"
}

down() {
  local file
  [[ -d $state ]] || return 0
  for file in "$state"/*.pid; do
    file=$(basename "$file" .pid)
    if pid_of "$file" >/dev/null; then kill_node "$file"; fi
  done
  ip link del "$name" 2>/dev/null || true
  rm -r "$state"
  rmdir --ignore-fail-on-non-empty "$(dirname "$state")"
}

[[ $name =~ ^[a-z][a-z0-9]{0,11}$ ]] || die "LAB_NAME is up to 12 small letters and digits."
[[ ${1:-} =~ ^(up|shape|exec|kill|down|be-node)$ ]] || usage
[[ $EUID == 0 ]] || die "network namespaces need root. Use sudo."
case $1:$# in
  up:[23]) up "${@:2}" ;;
  shape:2) need_lab; shape "$2" ;;
  exec:[12]) usage ;;
  exec:*) need_lab; on_node "${@:2}" ;;
  kill:2) need_lab; kill_node "$2" ;;
  down:1) down ;;
  be-node:3) be_node "$2" "$3" ;;
  *) usage ;;
esac

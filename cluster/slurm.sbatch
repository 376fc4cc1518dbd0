#!/usr/bin/env bash
# A Ray cluster for the length of one sweep. Activate the environment that has this package, then:
#
#   sbatch cluster/slurm.sbatch sweep.yaml --output results/my-sweep
#
# The arguments are those of `orchestrator run`. The same command goes on from where the time limit cut it off.
# Set the nodes, GPUs and partition for your site. The home folder must be shared, since it holds Ray's token.
#
#SBATCH --job-name=scaling-sweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00
# Neighbours on a node would disturb the timings. That alone does not give the job the node's memory.
#SBATCH --exclusive
#SBATCH --mem=0
# Two minutes' warning, in which the sweep saves what it has.
#SBATCH --signal=B:TERM@120
set -euo pipefail

export RAY_AUTH_MODE=token RAY_worker_niceness=0
ray get-auth-token --generate >/dev/null

head_node=$SLURMD_NODENAME
address=$(getent ahostsv4 "$head_node" | awk '$1 !~ /^127\./ {print $1; exit}')
address=${address:-$(hostname --all-ip-addresses | cut -d' ' -f1)}
port=$((20000 + SLURM_JOB_ID % 10000))
# Slurm ends these steps, and so Ray, when this script ends.
step=(srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")

# Counted inside the step: this script is given all of its node's GPUs, and a step only --gpus-per-node of them.
start_ray() {
  echo "$SLURMD_NODENAME: $SLURM_CPUS_PER_TASK CPUs, ${SLURM_GPUS_ON_NODE:-0} GPUs"
  exec ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "$@"
}
start=(bash -c "$(declare -f start_ray); start_ray \"\$@\"" start_ray)

wait_for_nodes() {
  local count='import ray, sys; ray.init(sys.argv[1]); sys.exit(sum(n["Alive"] for n in ray.nodes()) < int(sys.argv[2]))'
  until timeout 60 python -c "$count" "$address:$port" "$1" &>/dev/null; do
    kill -0 $! 2>/dev/null || { echo "Ray did not start. Its error is above." >&2; exit 1; }
    ((SECONDS < 600)) || { echo "Fewer than $1 Ray nodes started in 10 minutes." >&2; exit 1; }
    sleep 3
  done
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head_node" \
  "${start[@]}" --head --node-ip-address="$address" --port="$port" --disable-usage-stats &
wait_for_nodes 1
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
  "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head_node" "${start[@]}" --address="$address:$port" &
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

exec orchestrator run --address "$address:$port" "$@"

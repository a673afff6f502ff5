#!/usr/bin/env bash
# Runs one job file on a Lockstep cluster that exists only for this Slurm allocation.
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 train.sh JOB.yaml FOLDER [--set a.b=v]...
#
# Every node must see FOLDER. The ranks write their checkpoints there, and in the end it holds the
# trained weights. With LOCKSTEP_STORAGE=s3://BUCKET/PREFIX, checkpoints go to that bucket instead.
# Shortly before the time limit, the runs save and the batch job requeues itself. The flags in
# LOCKSTEP_COORDINATOR_FLAGS and LOCKSTEP_WORKER_FLAGS are passed to those daemons.
#
#SBATCH --job-name=lockstep
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
PATH=$PATH:/opt/lockstep/bin

fail() {
  echo "train.sh: $2" >&2
  exit "$1"
}

is_alive() { kill -0 "$1" 2>/dev/null; }

is_in_state() { [[ $(lockstep list --state "$1") == *"$id"* ]]; }

count_checkpoints() { lockstep events "$id" --json | grep -c CHECKPOINT_SAVED || true; }

# Errors are ignored, so that a dead worker does not keep the others from saving.
for_each_worker() {
  for node in "${nodes[@]}"; do lockstep workers "$1" "$node" >/dev/null || true; done
}

start_coordinator() {
  local address flags storage=(--checkpoint-dir "$folder/checkpoints")
  # A host's own name often resolves to a loopback address, which other nodes cannot use.
  address=$({ getent ahostsv4 "$(hostname)" || true; hostname -I; } |
    awk '!found && $1 !~ /^127\./ { found = $1 } END { print found }')
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=lockstep \
    -addext "subjectAltName=IP:$address" -keyout "$secrets/tls.key" -out "$secrets/tls.crt"
  read -ra flags <<<"${LOCKSTEP_COORDINATOR_FLAGS:-}"
  if [[ -n ${LOCKSTEP_STORAGE:-} ]]; then
    storage=(--storage "$LOCKSTEP_STORAGE")
  else
    mkdir -p "$folder/checkpoints"
  fi
  exec 3< <(exec lockstep-coordinator --listen "$address:0" --state-dir "$folder/coordinator" \
    --tls-cert "$secrets/tls.crt" --tls-key "$secrets/tls.key" \
    --admin-token-file "$secrets/admin.token" --worker-token-file "$secrets/worker.token" \
    "${storage[@]}" "${flags[@]}")
  coordinator=$!
  # Only the coordinator needs the bucket's credentials.
  unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
  read -r _ _ LOCKSTEP_COORDINATOR <&3 || fail 3 "the coordinator did not start"
  unset LOCKSTEP_TOKEN LOCKSTEP_TLS LOCKSTEP_TLS_SERVER_NAME
  export LOCKSTEP_COORDINATOR LOCKSTEP_TLS_CA=$secrets/tls.crt LOCKSTEP_TOKEN_FILE=$secrets/admin.token
}

start_workers() {
  # shellcheck disable=SC2016  # The variables are expanded on each node.
  LOCKSTEP_TOKEN_FILE=$secrets/worker.token srun --ntasks="${#nodes[@]}" --ntasks-per-node=1 --whole \
    --cpu-bind=none --kill-on-bad-exit=0 --wait=0 --export=ALL bash -c '
      state=$(mktemp -d) || exit
      trap "rm -rf \"\$state\"" EXIT
      lockstep-worker --name "$SLURMD_NODENAME" --state-dir "$state" ${LOCKSTEP_WORKER_FLAGS:-}' &
  workers=$!
  local limit=$((SECONDS + 300))
  for node in "${nodes[@]}"; do
    until [[ $(lockstep workers --json) == *"\"$node\""* ]]; do
      if ! is_alive "$workers" || ((SECONDS > limit)); then fail 3 "the worker of $node did not join"; fi
      sleep 1
    done
  done
  # The workers are still drained if the previous allocation was killed while it was saving.
  for_each_worker uncordon
}

stop() {
  [[ -z $watcher ]] || { kill "$watcher" && wait "$watcher"; }
  # A removed worker exits, and its state folder is deleted. Slurm ends any worker that remains.
  if [[ -n $workers ]]; then
    for node in "${nodes[@]}"; do lockstep workers remove "$node" &>/dev/null || kill "$workers"; done
    wait "$workers"
  fi
  [[ -z $coordinator ]] || { kill "$coordinator" && wait "$coordinator"; }
  rm -rf "$secrets"
  workers='' coordinator='' watcher=''
} 2>/dev/null

(($# >= 2)) || fail 2 "usage: sbatch [OPTION...] train.sh JOB.yaml FOLDER [--set a.b=v]..."
job_file=$1
folder=$(realpath -m "$2")
shift 2
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
mkdir -p "$folder"
secrets=$(mktemp -d "$folder/secrets.XXXXXX")
workers='' coordinator='' watcher='' warned=false
trap 'stop || true' EXIT
trap 'warned=true' USR1

start_coordinator
start_workers
[[ -s $folder/job-id ]] || lockstep submit "$job_file" "$@" >"$folder/job-id"
id=$(<"$folder/job-id")
saved=$(count_checkpoints)
if is_in_state failed; then lockstep resume "$id" & else lockstep watch "$id" & fi
watcher=$!

# This cluster runs no other job, so if the job waits for a minute, it does not fit on these nodes.
busy=$SECONDS
while is_alive "$watcher" && ! $warned; do
  [[ $(lockstep workers --json) =~ \"busy_slots\":\ [1-9] ]] && busy=$SECONDS
  ((SECONDS - busy < 60)) || { lockstep status "$id"; fail 3 "the job does not start on these nodes"; }
  sleep 2
done

if is_alive "$watcher"; then
  echo "train.sh: the time is running out; saving" >&2
  # Cordon all workers first, so that a run that is drained from one does not restart on the others.
  for_each_worker cordon
  for_each_worker drain
  (($(count_checkpoints) > saved)) || fail 3 "nothing was saved in this allocation; give it more time"
  stop || true
  exec scontrol requeue "$SLURM_JOB_ID"
fi

status=0
wait "$watcher" || status=$?
watcher=''
lockstep report "$id" --out "$folder/report.html"
if is_in_state succeeded; then
  lockstep export "$id" "$folder/out"
  lockstep metrics "$id" >"$folder/out/metrics.csv"
fi
exit "$status"

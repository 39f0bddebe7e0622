#!/usr/bin/env bash
# Checks Ray's network isolation, resumption and node failure handling, in a network namespace that has loopback only.
# Linux, as root, with strace and iproute2, and with the project's Python first on PATH.
# Usage: benchmarks/ray_checks.sh
set -euo pipefail
[ "${1:-}" = inside ] || exec unshare --net --pid --fork --mount-proc "$0" inside  # no process outlives the checks
ip link set lo up
root=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d) && cd "$work_directory"
export PYTHONPATH=$root
run_cli() { python "$root/run.py" "$@"; }
wait_until() { for _ in $(seq 300); do "$@" && return; sleep 0.2; done; echo "timed out: $*"; return 1; }
check_trials() { python -c "import json, sys; trials = json.load(open('$1/search.json'))['trials']; sys.exit(not ($2))" 2>/dev/null; }
run_cli prepare --dataset=demo --state=error

echo "== A whole search contacts nothing but loopback"
strace -f --seccomp-bpf -e trace=connect,sendto,sendmsg,bind -o trace python "$root/run.py" tune --dataset=demo --trials=3 --epochs=2 >/dev/null
grep -oE '(inet_addr\(|AF_INET6, )"[^"]+"' trace | cut -d'"' -f2 | sort | uniq -c | tee addresses
[ -s addresses ] && [ -z "$(grep -vE ' (::1|(::ffff:)?127\.0\.0\.1)$' addresses)" ]

echo "== Ctrl-C stops Ray, and the search then resumes"
set -m
python "$root/run.py" tune --dataset=demo --trials=6 --epochs=6 --output=interrupted & search=$!
set +m
wait_until check_trials interrupted "any(t['status'] == 'finished' for t in trials)"
kill -INT -- -$search
wait $search || [ $? = 130 ]
wait_until bash -c '! pgrep -f "[r]aylet|[g]cs_server|[r]ay::"' >/dev/null
run_cli tune --dataset=demo --trials=6 --epochs=6 --output=interrupted >/dev/null
check_trials interrupted "len(trials) == 6 and all(t['status'] != 'unfinished' for t in trials)"

echo "== Two nodes that cannot read the dataset; the worker is lost halfway"
# Ray refuses a second node in its loopback-only mode, and replaces 127.0.0.1 by a route look-up outside it.
# So the nodes get other loopback addresses.
mkdir home private && echo '{}' > home/ray_bootstrap_config.yaml
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=disabled
start_node() {  # in a session of its own, so that one signal ends the whole node
  HOME=$work_directory/home setsid unshare --mount bash -c 'mount -t tmpfs none dataset && mount -t tmpfs none private && exec "$@"' _ \
    ray start --block --num-cpus=1 --object-store-memory=200000000 "$@" >>nodes.log 2>&1 &
}
start_node --head --node-ip-address=127.0.0.2 --port=6390 --include-dashboard=false
wait_until grep -q "Ray runtime started" nodes.log
start_node --address=127.0.0.2:6390 --node-ip-address=127.0.0.3; worker=$!
wait_until bash -c '[ "$(grep -c "Ray runtime started" nodes.log)" = 2 ]'
cluster=(tune --dataset=demo --trials=8 --epochs=8 --ray_address=127.0.0.2:6390)
run_cli "${cluster[@]}" --output=private/out 2>&1 | tee error.log || true
grep -q "every node mounts" error.log
run_cli "${cluster[@]}" --output=shared & search=$!
wait_until check_trials shared "len({t['node'] for t in trials if t['node']}) == 2"
kill -KILL $(ps -o pid= --sid $worker)
wait $search
check_trials shared "len(trials) == 8 and all(t['status'] in ('finished', 'stopped early') for t in trials)"
echo "All Ray checks passed."

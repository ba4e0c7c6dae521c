#!/usr/bin/env bash
# Starts the trainer on the nodes of a hostfile. Each needs it installed at the same path.
#   launch/deepspeed-nodes.sh launch/hostfile train CONFIG backend/zero3               over ssh, with pdsh
#   NODE_RANK=1 launch/deepspeed-nodes.sh launch/hostfile train CONFIG backend/zero3   run on each node, with no ssh
# Over ssh, variables travel through a .deepspeed_env file in this folder, one NAME=value a line.
set -euo pipefail

if [ $# -lt 2 ] || [ ! -f "$1" ]; then
  echo "usage: $0 HOSTFILE COMMAND [CONFIG ...] [key=value ...]; the hostfile must exist" >&2
  exit 2
fi
hostfile=$1
shift

first=$(awk 'NF && $1 !~ /^#/ { print $1; exit }' "$hostfile")
options=(--hostfile "$hostfile" --master_addr "${MASTER_ADDR:-$first}" --master_port "${MASTER_PORT:-29500}")
if [ -n "${NODE_RANK:-}" ]; then
  options+=(--no_ssh --node_rank "$NODE_RANK")
fi
exec deepspeed "${options[@]}" --module trainer "$@"

#!/usr/bin/env bash
# Runs a one-node Slurm in the folder $1 until its input ends. It is for a network namespace that
# has loopback alone, and a UTS namespace of its own.
set -euo pipefail
home=$1
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo wants an address other than 127.0.0.1
trap 'kill $(jobs -p); wait' EXIT
export SLURM_CONF=$home/slurm.conf
mkdir "$home/state" "$home/spool"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$home/munge,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
KillWait=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
(umask 277 && head -c 64 /dev/urandom >"$home/key")
munged -F -f --key-file="$home/key" --socket="$home/munge" --pid-file="$home/munged.pid" \
    --seed-file="$home/seed" &
timeout 60 bash -c "until [ -S '$home/munge' ]; do sleep 0.1; done"
slurmctld -D -c &
slurmd -D -N localhost &
timeout 60 bash -c 'until sinfo -h 2>/dev/null | grep -q idle; do sleep 0.2; done'
echo ready
cat >/dev/null
scancel --user=root --signal=KILL --full || true

#!/usr/bin/env bash
# Trains on as many hosts as there are, and goes on when one is lost. docs/cluster.md explains it.
#
#   sbatch examples/elastic.sbatch sft --config run.yaml --output /shared/runs/a
#
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -uo pipefail

fewest_hosts=${FEWEST_HOSTS:-$((SLURM_JOB_NUM_NODES * 3 / 4 > 0 ? SLURM_JOB_NUM_NODES * 3 / 4 : 1))}
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# USR1 comes 15 minutes before the time limit. On SIGTERM the ranks finish their step and save.
is_out_of_time=false
trap 'is_out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --no-kill --kill-on-bad-exit=0 --wait=0 torchrun \
    --nnodes "$fewest_hosts:$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 --shutdown-timeout 600 \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:29400" --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    -m isograd "$@" --resume &
step=$!
wait "$step"
status=$?
if $is_out_of_time; then
    wait "$step"  # the signal has ended the first wait
    status=$?
fi

# A run that keeps failing, as it would on bad input, is put back in the queue only so often.
failures=slurm-$SLURM_JOB_ID.failures
if ((status != 0)); then
    $is_out_of_time || date >>"$failures"
    if $is_out_of_time || (($(wc -l <"$failures") <= ${MOST_REQUEUES:-5})); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"

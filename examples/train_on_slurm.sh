#!/bin/bash
# Trains across time limits: sbatch examples/train_on_slurm.sh examples/save_and_resume.py
# Activate your environment first. sbatch passes it on.

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
# Once one rank has exited, the others get a minute. Killing them at once would hide their exit code.
srun --kill-on-bad-exit=0 --wait=60 python "$@"
status=$?

# SLURM sends SIGUSR1 two minutes before the limit. The script then saves, and exits with 75.
if [ $status -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

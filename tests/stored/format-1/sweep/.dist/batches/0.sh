#!/bin/bash
#SBATCH --array=0-1%2
#SBATCH --chdir=/tmp/project
#SBATCH --cpus-per-task=2
#SBATCH --job-name=app
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/tmp/project/sweep/.submitit/%A_%a_batch.log
#SBATCH --requeue
#SBATCH --signal=USR2@120
#SBATCH --time=60

trap : TERM USR2  # a shell that died of SLURM's warning would take the tasks with it
set +e  # whatever the setup chose, a failed run must reach the teardown

dist_job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
dist_logs=/tmp/project/sweep/.submitit/"$dist_job"
mkdir -p "$dist_logs"
export SUBMITIT_EXECUTOR=slurm SUBMITIT_FOLDER=/tmp/project/sweep/.submitit/%j
export SLURM_EXPORT_ENV=ALL  # after `sbatch --export=NONE`, srun would drop the setup's variables
srun --unbuffered --open-mode=append --kill-on-bad-exit=0 --wait=30 --output="${dist_logs//%/%%}/${dist_job}_%t_log.out" --error="${dist_logs//%/%%}/${dist_job}_%t_log.err" --nodes=1 --ntasks=1 --cpus-per-task=2 \
  /opt/env/bin/python -u -c 'import sys; sys.path[:] = filter(None, sys.path); import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2, 12, 15]); from dist_runtime.node.supervisor import main; main()' /tmp/project/sweep 0
dist_status=$?
# Supervisors that were killed could not requeue the run.
[ "$dist_status" -le 128 ] || /opt/env/bin/python -u -c 'import sys; sys.path[:] = filter(None, sys.path); import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2, 12, 15]); from dist_runtime.node.supervisor import main; main()' /tmp/project/sweep 0 aftermath

exit "$dist_status"

#!/bin/bash
#SBATCH --chdir=/tmp/project
#SBATCH --job-name=app
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --open-mode=append
#SBATCH --output=/tmp/project/grid/.submitit/%j_batch.log
#SBATCH --requeue
#SBATCH --signal=USR2@120
#SBATCH --time=60

trap : TERM USR2  # a shell that died of SLURM's warning would take the tasks with it
set +e  # whatever the setup chose, a failed run must reach the teardown

[ . -ef /tmp/project ] || export DIST_RUNTIME_WORK_DIR="$PWD"
dist_job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
dist_logs=/tmp/project/grid/.submitit/"$dist_job"
mkdir -p "$dist_logs"
unset SLURM_CLUSTERS SBATCH_CLUSTERS  # the job has its cluster
export SUBMITIT_EXECUTOR=slurm SUBMITIT_FOLDER=/tmp/project/grid/.submitit/%j
dist_slurm() (
  trap '' TERM USR2
  for name in ${!SLURM_@} ${!SLURMD_@} ${!SRUN_@} ${!SUBMITIT_@} ${!TORCHELASTIC_@} ${!PMI_@} ${!PMIX_@} ${!SQUEUE_@} ${!SINFO_@}; do
    case $name in SLURM_CLUSTERS|SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT) ;; *) unset "$name" ;; esac
  done
  unset SBATCH_ACCOUNT SBATCH_ARRAY_INX SBATCH_CONSTRAINT SBATCH_CPUS_PER_GPU SBATCH_EXCLUSIVE SBATCH_GPUS SBATCH_GPUS_PER_NODE SBATCH_GPUS_PER_TASK SBATCH_GRES SBATCH_JOB_NAME SBATCH_MEM_PER_CPU SBATCH_MEM_PER_GPU SBATCH_MEM_PER_NODE SBATCH_NO_REQUEUE SBATCH_PARTITION SBATCH_QOS SBATCH_SIGNAL SBATCH_TIMELIMIT SBATCH_WAIT SLURM_HINT
  [ "$1" != squeue ] || export SLURM_TIME_FORMAT=%s
  exec "$@"
)
dist_fits() { dist_slurm sbatch --test-only --dependency= "$@" \
  /tmp/project/grid/.dist/batches/2.sh >/dev/null 2>&1; }
dist_move_off() (
  trap '' TERM USR2  # our own requeue sends one
  failed=/tmp/project/grid/.dist/failed-starts/$dist_job
  bad=/tmp/project/grid/.dist/bad-nodes tries=0
  until row=$(dist_slurm squeue -h -j "$dist_job" -o '%T|%x' | grep '|'); do
    ((++tries < 30)) && sleep 10 || exit
  done
  IFS='|' read -r state excluded <<<"$row"
  [ "$state" = RUNNING ] || exit
  echo "Python did not start on $SLURMD_NODENAME." >&2
  if [ -s "$failed" ]; then
    echo "Nor did it on $(<"$failed"). Check hydra.launcher.python and setup." >&2
    rm -f "$bad/$(<"$failed")" "$failed"
    exit
  fi
  mkdir -p "$bad" "${failed%/*}" && touch "$bad/$SLURMD_NODENAME" || exit
  trap 'rm -f "$bad/$SLURMD_NODENAME" "$failed"' EXIT  # unless the job moves
  nodes=$(cd "$bad" && printf %s, ${excluded:+"$excluded"} *); nodes=${nodes%,}
  dist_fits --exclude="$nodes" || nodes=${excluded:+$excluded,}$SLURMD_NODENAME
  dist_fits --exclude="$nodes" || ! dist_fits || exit
  echo "$SLURMD_NODENAME" >"$failed"
  dist_slurm scontrol update JobId="${SLURM_ARRAY_JOB_ID:-$dist_job}" ExcNodeList="$nodes" 2>/dev/null  # the others, before the node comes free
  dist_slurm scontrol requeue Incomplete "$dist_job" || exit
  trap - EXIT
  dist_slurm scontrol update JobId="$dist_job" ExcNodeList="$nodes"
)

dist_logged=$(stat -Lc %s /proc/$$/fd/2)
export SLURM_EXPORT_ENV=ALL  # after `sbatch --export=NONE`, srun would drop the setup's variables
srun --unbuffered --open-mode=append --kill-on-bad-exit=0 --wait=30 --output="${dist_logs//%/%%}/${dist_job}_%t_log.out" --error="${dist_logs//%/%%}/${dist_job}_%t_log.err" --nodes=1 --ntasks=1 --ntasks-per-node=1 \
  /opt/env/bin/python -u -c 'import sys; sys.path[:] = filter(None, sys.path); import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2, 12, 15]); from dist_runtime.node.supervisor import main; main()' /tmp/project/grid 2
dist_status=$?
dist_closed() {
  case $? in 100 | 101 | 175) dist_status=$(($? - 100)) ;; *) false ;; esac
}
if [ "$dist_status" != 0 ] && [ "$dist_status" != 75 ]; then
  dist_said=$([ -f /proc/$$/fd/2 ] && tail -c +$((dist_logged + 1)) /proc/$$/fd/2 | tail -c 2000)
  /opt/env/bin/python -u -c 'import sys; sys.path[:] = filter(None, sys.path); import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2, 12, 15]); from dist_runtime.node.supervisor import main; main()' /tmp/project/grid 2 aftermath "$dist_status" "$dist_said"
  dist_closed || dist_move_off
fi

exit "$dist_status"

#!/bin/bash
# Train under Slurm, through time limits and pre-emption. The arguments are `seqmill train`'s:
#
#   sbatch examples/train.sbatch recipe.yaml out=/shared/runs/ende
#   sbatch --nodes=4 --time=24:00:00 examples/train.sbatch recipe.yaml out=/shared/runs/ende
#
# Start one task for each GPU. Options that are given to sbatch override those below.
#
#SBATCH --job-name=seqmill
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

save_seconds=${SAVE_SECONDS:-240} # The time to save in. It must be less than that of --signal.
max_retries=${MAX_RETRIES:-3}     # After a failure, within one allocation.
max_requeues=${MAX_REQUEUES:-100}

# Since Slurm 22.05, srun may not inherit the job's --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

step=      # The process id of srun, while it runs.
timer=     # That of the countdown to save in.
ending=    # This becomes "requeue" or "exit" when the job must give up its nodes.

# The time limit is near. srun passes USR1 on to the tasks, which save and stop.
on_warning() {
  ending=${ending:-requeue}
  [ -n "$step" ] && [ -z "$timer" ] || return 0
  kill -USR1 "$step" 2>/dev/null
  # Tasks that hang are killed in time to requeue, and the run resumes from its last checkpoint.
  (
    for ((second = 0; second < save_seconds; second++)); do sleep 1; done
    kill -TERM "$step"
  ) >/dev/null 2>&1 &
  timer=$!
}
trap on_warning USR1
# Slurm itself is ending the job, and will requeue it unless it was cancelled.
trap 'ending=exit' TERM

status=1
for ((retry = 0; retry <= max_retries; retry++)); do
  [ -z "$ending" ] || break
  # The tasks that outlive a failed one get a minute to say what happened.
  srun --kill-on-bad-exit=0 --wait=60 seqmill train "$@" &
  step=$!
  [ "$ending" != requeue ] || on_warning
  # A signal cuts `wait` short, and only the last one gives srun's own status.
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done
  wait "$step"
  status=$?
  step=
  [ -z "$timer" ] || kill "$timer" 2>/dev/null

  case $status in
    0 | 2) exit $status ;; # The run is finished, or its input was refused.
    # The tasks were signalled, as they are when a pre-empted job's grace time begins.
    $((128 + $(kill -l TERM))) | $((128 + $(kill -l USR1)))) ending=${ending:-requeue} ;;
    *) [ -n "$ending" ] || echo "Training failed with status $status." >&2 ;;
  esac
done

if [ "$ending" = requeue ]; then
  if [ "${SLURM_RESTART_COUNT:-0}" -lt "$max_requeues" ]; then
    echo "Requeueing job $SLURM_JOB_ID, which will resume from its last checkpoint." >&2
    # With Incomplete, a job that has just been cancelled stays cancelled.
    scontrol requeue Incomplete "$SLURM_JOB_ID"
  else
    echo "Job $SLURM_JOB_ID has been requeued $max_requeues times. Submit it again to go on." >&2
  fi
fi
exit $status

defaults:
  - _self_
  - override hydra/launcher: dist_slurm

run: ???  # the folder of a run of train.py
noise: 0.0

hydra:
  launcher:
    runs_per_job: 100

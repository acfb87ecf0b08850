# train.py --config-name search -m
defaults:
  - train
  - _self_
  - override hydra/launcher: dist_slurm
  - override hydra/sweeper: dist_search

hydra:
  sweeper:
    metric: val/accuracy
    direction: maximize
    n_trials: 24
    n_jobs: 4  # trials at once; each job draws its next as one ends
    early_stopping:
      min_steps: 50  # trials are compared at 50 steps, at 150, at 450 and so on
    params:
      lr: tag(log, interval(1e-4, 1e-1))
      batch_size: choice(32, 64, 128)

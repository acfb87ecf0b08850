# train.py --config-name search -m
defaults:
  - train
  - _self_
  - override hydra/launcher: dist_slurm
  - override hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 12
    n_jobs: 4  # trials that run at once, each as a job of its own
    max_failure_rate: 0.5
    sampler:
      seed: 0
    params:
      lr: tag(log, interval(1e-4, 1e-1))
      batch_size: choice(32, 64, 128)

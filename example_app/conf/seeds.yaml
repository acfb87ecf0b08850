# train.py --config-name seeds -m: twelve seeds, as many at once as this machine has GPUs, or else cores
defaults:
  - train
  - _self_
  - override hydra/launcher: dist_local

hydra:
  launcher:
    gpus_per_node: 1
    runs_at_once: auto
  sweeper:
    params:
      seed: range(12)

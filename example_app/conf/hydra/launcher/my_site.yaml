# What every job at one site needs, under one name: hydra/launcher=my_site
defaults:
  - dist_slurm

partition: ${oc.env:MY_PARTITION,gpu}
gpus_per_node: 4
cpus_per_gpu: 8
timeout_min: 720
signal_delay_s: 300  # long enough for a step and a save
setup:
  - export TMPDIR=/var/tmp  # the node's own disk, where stage() copies to

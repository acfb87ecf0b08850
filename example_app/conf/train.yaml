lr: 1e-2
epochs: 30
batch_size: 64  # over all ranks
seed: 0

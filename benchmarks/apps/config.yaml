contender: ours
width: 64  # of the model's one square layer
batch: 8
step_s: 0.0  # the time that a step waits, as for a GPU
every: 1000000  # steps between saves
timed_steps: 0
x: 0

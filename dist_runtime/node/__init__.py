"""The supervisor: our process in each SLURM task. It runs no user code and never imports torch.

Each supervisor keeps a fork server process that forks its ranks. The first one also hosts the leader, to
which all of them connect. The leader alone decides: when an attempt starts, when it is over, what ended
it and what follows.
"""

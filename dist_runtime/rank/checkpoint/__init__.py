"""Saving and restoring a run's state. docs/checkpoints.md describes the format.

`manager` decides when to save, and commits each save. `checkpointer` builds on it for an app's own loop, and
writes with `torch.distributed.checkpoint`. Ranks coordinate through the store and not a process group, so a
background save neither interleaves with the app's collectives nor fails when the app destroys its group.
"""

"""Saving and restoring a run's state. docs/checkpoints.md describes the format.

`manager` decides when to save, and `trainings` which others of the run save with it. `saver` carries that
out, and `drafts` commits them. `checkpointer` builds on that for an app's own loop: `entries` sorts its
state, `snapshot` takes a rank's share, `saving` writes it with `torch.distributed.checkpoint`, and
`restoring` reads it.

Ranks coordinate through the store and not a process group, so a background save neither interleaves with the
app's collectives nor fails when the app destroys its group.
"""

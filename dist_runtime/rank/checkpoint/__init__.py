"""`Checkpointer`, on `torch.distributed.checkpoint`. docs/checkpoints.md describes the format.

Ranks coordinate through the store and not a process group, so a save in the background neither
interleaves with the app's collectives nor fails when the app destroys its group.
"""

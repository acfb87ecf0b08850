"""The library that the user's code calls: `init`, `should_stop`, `stage` and `Checkpointer`."""

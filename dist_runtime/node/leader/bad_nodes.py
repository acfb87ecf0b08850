"""What one run has learned of a node, for the sweep's other runs.

Only a node whose GPUs or Python do not work counts. Crashes and silences may be the run's own doing.
"""

import contextlib

from dist_runtime.node.context import JobContext
from dist_runtime.record.status import Attempt
from dist_runtime.system.files import DamagedRecord


def learn(context: JobContext, attempts: list[Attempt], *, has_failed: bool) -> None:
    """Pass on what a run's attempts show, now that the last has ended."""
    blamed = [each.failure.host for each in attempts if each.failure and each.failure.kind == "gpus"]
    last = attempts[-1].failure
    if has_failed and len(set(blamed)) > 1:  # it failed wherever it went
        context.sweep_record.clear_bad_nodes(blamed)
    elif last is not None and last.kind == "gpus" and not context.job.is_foreground:
        keep_sweep_off(context, last.host)


def keep_sweep_off(context: JobContext, node: str) -> None:
    """Put a node on record as bad, and exclude it from the sweep's pending jobs."""
    record = context.sweep_record
    record.mark_bad_node(node)
    with contextlib.suppress(OSError, DamagedRecord):
        batches = {
            record.script_file(number): record.read_batch(number) for number in record.numbers("batches")
        }
        context.job.keep_others_off(list(dict.fromkeys([node, *record.bad_nodes()])), batches)

"""The recipes of docs/frameworks.md, through a stop and a crash."""

import json
import signal
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.interruptions import endings

TRACKED = """
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    rt = dist_runtime.init()
    checkpoints = dist_runtime.Checkpointer({}, every_steps=5, background=False)
    start = checkpoints.restore()
    run = wandb.init(id=rt.run_id, resume="allow", dir=rt.output_dir, mode=None if rt.is_main else "disabled")
    with SummaryWriter(rt.output_dir / "tensorboard", purge_step=start) as writer:
        for step in range(start, 9):
            run.log({"loss": 1 / (step + 1)}, step=step)
            writer.add_scalar("attempt", rt.attempt, step)
            if (rt.attempt, step) == (0, 2):
                report()
                wait_until(is_asked_to_stop)
            if (rt.attempt, step) == (1, 7):
                writer.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            checkpoints.step()
    return rt.run_id
"""


def logged_steps(path):
    """The file is a LevelDB log: after its header, a checksum, a length and a type before each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, records = path.read_bytes()[7:], []
    while data:
        _, size, _ = struct.unpack_from("<IHB", data)
        records.append(Record.FromString(data[7 : 7 + size]))
        data = data[7 + size :]
    items = (item for record in records for item in record.history.item)
    return [json.loads(item.value_json) for item in items if "_step" in (item.key, *item.nested_key)]


def test_an_interrupted_run_is_one_wandb_run_and_one_tensorboard_curve(project):
    project.app(TRACKED)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(project.path)}
    sweep = project.sweep(**offline)
    project.await_reports(1)
    sweep.process.send_signal(signal.SIGUSR2)
    sweep.succeeds()
    assert endings(project) == ["timeout", "crash", "completed"]

    curve = EventAccumulator(str(project.path / "sweep/0/tensorboard")).Reload().Scalars("attempt")
    assert [(point.step, point.value) for point in curve] == list(enumerate([0, 0, 0, 1, 1, 2, 2, 2, 2]))

    parts = sorted(project.path.glob("sweep/0/wandb/offline-run-*/*.wandb"))
    assert [part.name for part in parts] == [f"run-{project.values()[0]}.wandb"] * 3
    assert (logged_steps(parts[0]), logged_steps(parts[2])) == ([0, 1, 2], [5, 6, 7, 8])
    project.assert_no_process_left()

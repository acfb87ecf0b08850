"""Times a launcher from its creation until it has submitted, with Hydra's own composing left out."""

import os
import time
from typing import Any

import hydra
import submitit
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from notes import note
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(_cfg: DictConfig) -> None:
    raise RuntimeError("These jobs are held, and never start.")


def time_the_launcher() -> None:
    instantiate, started = Plugins.instantiate_launcher, 0.0

    def start(*args: Any, **kwargs: Any) -> Any:
        nonlocal started
        started = time.monotonic()
        launcher: Any = instantiate(*args, **kwargs)
        launch = launcher.launch
        launcher.launch = lambda *args, **kwargs: stop(launch(*args, **kwargs))
        return launcher

    def stop(*_: object) -> None:
        note("submitted", seconds=time.monotonic() - started)
        os._exit(0)

    patches = [
        (Plugins, "instantiate_launcher", start),
        (Sweeper, "validate_batch_is_legal", lambda *_: None),  # where Hydra composes every run
        (submitit.Job, "results", stop),  # where the stock launcher begins to wait
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


if __name__ == "__main__":
    time_the_launcher()
    main()

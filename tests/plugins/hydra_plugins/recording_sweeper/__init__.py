"""The basic sweeper, writing down the JobReturns that it is handed."""

import json
from pathlib import Path

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.config_store import ConfigStore


class RecordingSweeper(basic_sweeper.BasicSweeper):
    def sweep(self, arguments):
        launch = self.launcher.launch

        def recording(*args, **kwargs):
            returns = launch(*args, **kwargs)
            with Path(self.config.hydra.runtime.cwd, "returns.jsonl").open("a") as file:
                for each in returns:
                    value = each._return_value
                    kinds = [kind.__name__ for kind in type(value).__mro__]
                    row = {"overrides": each.overrides, "status": each.status.name, "value": value}
                    print(json.dumps({**row, "types": kinds}, default=str), file=file)
            return returns

        self.launcher.launch = recording
        return super().sweep(arguments)


ConfigStore.instance().store(
    group="hydra/sweeper",
    name="recording",
    node={"_target_": f"{__name__}.RecordingSweeper", "max_batch_size": None, "params": None},
)

"""Every part of another package that we patch, or use though it is private.

The code that uses one checks it first, and `dist-sweep doctor` checks them all.
docs/architecture.md lists them.
"""

import importlib.util
from collections.abc import Iterator

from dist_runtime.compat.guards import Internal

# Python
PROCESS_START = Internal(
    "multiprocessing.process", "BaseProcess.start", "loader workers that outlive SLURM's warning", ("self",)
)
PROCESS_CONFIG = Internal(
    "multiprocessing.process",
    "_current_process._config",
    "removing the temporary files of loader workers",
    is_optional=True,
)
SPAWN_DATA = Internal(
    "multiprocessing.spawn", "get_preparation_data", "frozen code in spawned workers", ("name",)
)
GET_CODE = Internal("importlib.machinery", "SourceFileLoader.get_code", "frozen code", ("fullname",))
FIND_SPEC = Internal("importlib.machinery", "FileFinder.find_spec", "frozen code", ("fullname", "target"))
OPEN_CODE = Internal("io", "open_code", "a frozen script")
INTERPRETER_FLAGS = Internal(
    "subprocess", "_args_from_interpreter_flags", "passing Python's flags on to the ranks"
)
FINALIZERS = Internal("weakref", "finalize._registry", "a quick exit", is_optional=True)

# Hydra and submitit
RUN_HYDRA = Internal("hydra.main", "_run_hydra", "stepping in at @hydra.main", ("task_function",))
CREATE_HYDRA = Internal(
    "hydra._internal.hydra",
    "Hydra.create_main_hydra2",
    "composing a run's config",
    ("task_name", "config_search_path"),
)
SEARCH_PATH = Internal(
    "hydra._internal.config_search_path_impl",
    "ConfigSearchPathImpl.append",
    "composing a run's config",
    ("provider", "path"),
)
CALLBACKS = Internal("hydra._internal.callbacks", "Callbacks", "Hydra's job callbacks", ("config",))
CONFIG_SOURCES = Internal("hydra._internal.sources_registry", "SourcesRegistry.resolve", "frozen configs")
BASIC_SWEEPER = Internal(
    "hydra._internal.core_plugins.basic_sweeper",
    "BasicSweeper.split_arguments",
    "counting a sweep's runs",
    ("overrides", "max_batch_size"),
)
VALIDATE_BATCH = Internal(
    "hydra.plugins.sweeper",
    "Sweeper.validate_batch_is_legal",
    "a quick start of a large sweep",
    ("batch",),
    is_optional=True,
)
APPLY_OVERRIDES = Internal(
    "hydra._internal.config_loader_impl",
    "ConfigLoaderImpl._apply_overrides_to_config",
    "a quick start of a large sweep",
    ("overrides", "cfg"),
    is_optional=True,
)
INSTANTIATE_LAUNCHER = Internal(
    "hydra.core.plugins",
    "Plugins.instantiate_launcher",
    "presets that still have the stock launcher's _target_",
    ("config",),
    is_optional=True,
)
INSTANTIATE_SWEEPER = Internal(
    "hydra.core.plugins",
    "Plugins.instantiate_sweeper",
    "presets that still have the Optuna sweeper's _target_",
    ("config",),
    is_optional=True,
)
RESOLVERS = Internal(
    "omegaconf.basecontainer", "BaseContainer._resolvers", "the resolvers of Hydra's callbacks"
)
NODE_METADATA = Internal("omegaconf.base", "Metadata", "quicker copies of configs", is_optional=True)
HYDRA = [RESOLVERS, RUN_HYDRA, CREATE_HYDRA, SEARCH_PATH, CALLBACKS, CONFIG_SOURCES, BASIC_SWEEPER]
SUBMITIT_EXPORT = Internal(
    "submitit.helpers",
    "TorchDistributedEnvironment.export",
    "the launcher's ranks",
    ("set_cuda_visible_devices",),
    is_optional=True,
)

# torch
CREATE_STORE = Internal(
    "torch.distributed.rendezvous",
    "_create_c10d_store",
    "fresh keys for each group",
    ("hostname", "port", "rank", "world_size", "timeout"),
)
DEFAULT_STORE = Internal(
    "torch.distributed.distributed_c10d", "_get_default_store", "agreeing on saves and stops"
)
GROUPS = Internal(
    "torch.distributed.distributed_c10d", "_world.pg_map", "telling who waits for whom", is_optional=True
)
SEQUENCE_NUMBER = Internal(
    "torch._C._distributed_c10d",
    "Backend._get_sequence_number_for_group",
    "telling who waits for whom",
    is_optional=True,
)
GET_BACKEND = Internal(
    "torch.distributed", "ProcessGroup._get_backend", "leaving a gloo group without a hang", is_optional=True
)
WORKER_LOOP = Internal(
    "torch.utils.data._utils.worker", "_worker_loop", "loader workers that outlive SLURM's warning"
)
GET_ITERATOR = Internal(
    "torch.utils.data.dataloader",
    "DataLoader._get_iterator",
    "resuming a loader with the same random numbers",
)
FILE_PREFIX = Internal(
    "torch.distributed.checkpoint.filesystem", "_StoragePrefix", "saving in several files", ("prefix",)
)
DDP_PRE_FORWARD = Internal(
    "torch.nn.parallel.distributed", "DistributedDataParallel._pre_forward", "resuming DDP with the same sums"
)
DDP_PREPARE = Internal("torch.distributed", "Reducer.prepare_for_backward", "resuming DDP with the same sums")

# Lightning, in an app that knows nothing of us. No version's import may fail for these.
TRAINER_INIT = Internal(
    "lightning.pytorch.trainer.trainer", "Trainer.__init__", "the launcher's ranks", is_optional=True
)
TRAINER_FIT = Internal(
    "lightning.pytorch.trainer.trainer", "Trainer.fit", "checking the ranks", is_optional=True
)
FABRIC_INIT = Internal("lightning.fabric.fabric", "Fabric.__init__", "the launcher's ranks", is_optional=True)
PARSE_DEVICES = Internal(
    "lightning.pytorch.accelerators.cuda",
    "CUDAAccelerator.parse_devices",
    "each rank's own GPU",
    ("devices",),
    is_optional=True,
)
SIGNAL_HANDLERS = Internal(
    "lightning.pytorch.trainer.connectors.signal_connector",
    "_SignalConnector.register_signal_handlers",
    "keeping SIGTERM",
    is_optional=True,
)
RANK_ZERO_ONLY = Internal("lightning.fabric.utilities.rank_zero", "rank_zero_only.rank", "preloading it")

# Accelerate
STATE_INIT = Internal("accelerate.state", "PartialState.__init__", "each rank's own GPU", is_optional=True)
WAIT_FOR_EVERYONE = Internal(
    "accelerate.state", "PartialState.wait_for_everyone", "each rank's own GPU", is_optional=True
)

# The callbacks
LIGHTNING_CALLBACK = [
    Internal(
        "lightning.pytorch.loops.training_epoch_loop",
        "_TrainingEpochLoop.advance",
        "saving between two batches",
        ("data_fetcher",),
    ),
    Internal(
        "lightning.pytorch.loops.training_epoch_loop",
        "_TrainingEpochLoop.on_run_start",
        "resuming at a batch",
        ("data_fetcher",),
    ),
    Internal(
        "lightning.pytorch.loops.fit_loop", "_FitLoop._load_combined_loader_states", "resuming at a batch"
    ),
    Internal(
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector",
        "_LoggerConnector.log_metrics",
        "passing on what the Trainer logs",
        ("metrics",),
    ),
    Internal("lightning.pytorch.loops.fit_loop", "_FitLoop.setup_data", "resuming with reloaded loaders"),
    Internal("lightning.pytorch.loops.fit_loop", "_FitLoop.on_advance_start", "resuming with thawed layers"),
    Internal("lightning.pytorch.loops.fetchers", "_DataFetcher.reset", "resuming at a batch"),
    Internal(
        "lightning.pytorch.strategies.strategy",
        "Strategy.load_checkpoint",
        "loading its checkpoints",
        ("checkpoint_path",),
    ),
]
SAVE_CHECKPOINT = Internal(
    "transformers.trainer", "Trainer._save_checkpoint", "saving between two steps", ("model", "trial")
)
LOAD_OPTIMIZER = Internal(
    "transformers.trainer",
    "Trainer._load_optimizer_and_scheduler",
    "keeping a changed learning rate",
    ("checkpoint",),
)
SKIP_BATCHES = Internal(
    "transformers.trainer", "skip_first_batches", "resuming an epoch in its own order", ("dataloader",)
)

ALL = [*(each for each in list(globals().values()) if isinstance(each, Internal)), *LIGHTNING_CALLBACK]


def problems() -> Iterator[str]:
    """What is wrong with any of them in the packages that are installed. This imports those packages."""
    for internal in ALL:
        renamed = internal.in_package("lightning.pytorch", "pytorch_lightning")
        for each in {internal, renamed.in_package("lightning.fabric", "lightning_fabric")}:
            if importlib.util.find_spec(each.module.partition(".")[0]) and (problem := each.problem()):
                yield problem

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from hydra.core.utils import JobReturn
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction

# By module: Hydra's scanner would register any launcher class that it finds here a second time.
from hydra_plugins.hydra_submitit_launcher import submitit_launcher as stock
from omegaconf import DictConfig

from dist_runtime.errors import StartupError, UsageError


class _DistLauncher(stock.BaseSubmititLauncher):
    @abstractmethod
    def _is_local(self) -> bool: ...

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from dist_runtime.sweep.launch import SweepLauncher

        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        with _usage_errors_without_traceback():
            self._sweep = SweepLauncher(hydra_context, task_function, config, is_local=self._is_local())

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        with _usage_errors_without_traceback():
            return self._sweep.launch(job_overrides, initial_job_idx)

    def dist_search(self, arguments: Sequence[str]) -> None:
        """For `DistSearchSweeper` alone."""
        with _usage_errors_without_traceback():
            self._sweep.search(arguments)


class DistSlurmLauncher(_DistLauncher):
    def _is_local(self) -> bool:
        return False


class DistLocalLauncher(_DistLauncher):
    def _is_local(self) -> bool:
        return True


@contextlib.contextmanager
def _usage_errors_without_traceback() -> Iterator[None]:
    try:
        yield
    except (UsageError, StartupError) as error:
        raise CompactHydraException(str(error)) from None

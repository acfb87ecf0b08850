"""What training changes in a Lightning module and its checkpoint lacks."""

from typing import Any

from torch import nn

from dist_runtime.rank.checkpoint import gradients, metric_sums


class ModuleState:
    """Saves and restores frozen layers, modes, torchmetrics' sums and manual optimization's gradients.

    Make it after the app's `on_train_start`, and before the first epoch begins.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._as_built = module, _switches(module)
        if not module.automatic_optimization:
            gradients.mark_when_used()

    def capture(self) -> dict[str, Any]:
        module = self._module
        # One optimizer's step moves global_step, though another may be in the middle of an accumulation.
        pending = {} if module.automatic_optimization else gradients.capture(dict(module.named_parameters()))
        return {
            "switches": _switches(module),
            "switches_as_built": self._as_built,
            "gradients": pending,
            "torchmetrics": metric_sums.capture(dict(module.named_modules())),
        }

    def apply(self, saved: dict[str, Any]) -> None:
        parameters, modules = dict(self._module.named_parameters()), dict(self._module.named_modules())
        if saved.get("switches_as_built") == self._as_built:  # a fork may have frozen other layers
            trained, in_training_mode = saved["switches"]
            for name in parameters.keys() & trained.keys():
                if parameters[name].requires_grad != trained[name]:
                    parameters[name].requires_grad_(trained[name])
            for name in modules.keys() & in_training_mode.keys():
                modules[name].training = in_training_mode[name]
        if pending := saved.get("gradients"):
            gradients.apply(parameters, pending)
        metric_sums.apply(modules, saved.get("torchmetrics", {}))


def _switches(module: nn.Module) -> list[dict[str, bool]]:
    """Which parameters are trained, and which modules are in training mode."""
    return [
        {name: each.requires_grad for name, each in module.named_parameters()},
        {name: each.training for name, each in module.named_modules()},
    ]

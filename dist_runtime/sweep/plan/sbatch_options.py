"""sbatch options as launcher keys, so that one which we act on means the same however it is given.

From strongest to weakest: a `#SBATCH` line in `setup`, `additional_parameters`, a key, an `SBATCH_*`
variable.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from dist_runtime.errors import UsageError
from dist_runtime.scheduler import script

_NUMBERS = {
    "nodes": "nodes", "ntasks-per-node": "tasks_per_node", "cpus-per-task": "cpus_per_task",
    "cpus-per-gpu": "cpus_per_gpu", "gpus-per-node": "gpus_per_node", "gpus-per-task": "gpus_per_task",
    "time": "timeout_min",
}  # fmt: skip
_TEXTS = (
    "account", "constraint", "exclude", "gres", "mem", "mem-per-cpu", "mem-per-gpu", "nodelist", "partition",
    "qos",
)  # fmt: skip
_TOTALS = {"ntasks": "tasks_per_node", "gpus": "gpus_per_node"}  # of the whole job
_RESERVED = {"array": "the sweep is the array; see array_parallelism", "wrap": "see setup and teardown"}
_ALSO_ACTED_ON = ("clusters", "gpus", "signal", "time-min", "tres-per-task")
_ALIASES = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "G": "gpus", "M": "clusters",
    "N": "nodes", "p": "partition", "q": "qos", "t": "time", "w": "nodelist", "x": "exclude",
    "tasks-per-node": "ntasks-per-node",
}  # fmt: skip

_GPU_KEYS = ("gpus_per_node", "gpus_per_task")
_MEMORY_KEYS = ("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu")
# Each variable's option, and the keys of which any takes its place.
_VARIABLES: dict[str, tuple[str, tuple[str, ...]]] = {
    "SBATCH_ACCOUNT": ("account", ("account",)),
    "SBATCH_PARTITION": ("partition", ("partition",)),
    "SBATCH_QOS": ("qos", ("qos",)),
    "SBATCH_CONSTRAINT": ("constraint", ("constraint",)),
    "SBATCH_EXCLUSIVE": ("exclusive", ("exclusive",)),
    "SBATCH_NO_REQUEUE": ("no-requeue", ()),
    "SLURM_HINT": ("hint", ()),
    "SBATCH_GRES": ("gres", ("gres",)),
    "SBATCH_GPUS_PER_NODE": ("gpus-per-node", _GPU_KEYS),
    "SBATCH_GPUS_PER_TASK": ("gpus-per-task", _GPU_KEYS),
    "SBATCH_GPUS": ("gpus", _GPU_KEYS),
    "SBATCH_CPUS_PER_GPU": ("cpus-per-gpu", ("cpus_per_gpu", "cpus_per_task")),
    "SBATCH_MEM_PER_NODE": ("mem", _MEMORY_KEYS),
    "SBATCH_MEM_PER_CPU": ("mem-per-cpu", _MEMORY_KEYS),
    "SBATCH_MEM_PER_GPU": ("mem-per-gpu", _MEMORY_KEYS),
}
_DEFAULTS = {"SBATCH_TIMELIMIT": "timeout_min", "SBATCH_JOB_NAME": "name"}  # of these keys
# The others would undo the sweep's array or its notice.
_NEVER_FOR_SBATCH = (*_DEFAULTS, "SBATCH_SIGNAL", "SBATCH_ARRAY_INX", "SBATCH_WAIT")
_IN_A_LINE = re.compile(r""" +(?:--([\w-]+)[= ]|-(\w) *)("[^"]*"|'[^']*'|[^\s-]\S*)""")
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def as_keys(keys: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """The keys, with the options that we act on moved into them. Raises UsageError."""
    folded = {key: None if value == "" and key != "name" else value for key, value in keys.items()}
    for key in (option.replace("-", "_") for option in _TEXTS):
        if type(folded.get(key)) is int:  # in a preset that has no schema
            folded[key] = str(folded[key])
    options = _take_options(folded)
    folded["additional_parameters"] = {}
    for option in sorted(options, key=lambda option: option in _TOTALS):  # those need the nodes
        _set(folded, option, options[option])
    for total, per_node in (("ntasks", "ntasks-per-node"), ("gpus", "gpus-per-node")):
        if options.get(total) and options.get(per_node) and str(options[per_node]) != folded[_TOTALS[total]]:
            raise UsageError(
                f"--{total}={options[total]} contradicts --{per_node}={options[per_node]}. Give only one."
            )
    for variable, (option, rivals) in _VARIABLES.items():
        is_set = option in options or any(folded.get(key) is not None for key in rivals)
        if env.get(variable) and not is_set and _goes_with_the_gpus(folded, option, env[variable]):
            _set(folded, option, True if option == "no-requeue" else env[variable])
    if folded.get("tasks_per_node") is None:  # Hydra 1.4's stock config allows that
        folded["tasks_per_node"] = 1
    if "timeout_min" in folded:
        folded["timeout_min"] = minutes(folded["timeout_min"])
    _move_gpu_type_to_gres(folded)
    return folded


def options_that_beat(names: Collection[str], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those in `setup` and `additional_parameters` that take the place of one of the named keys."""
    options = _take_options(dict(keys))
    return {option: value for option, value in options.items() if not _keys_of(option).isdisjoint(names)}


def with_changes(keys: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The keys with changes that take effect, in whichever way the old value was given."""
    changed = {**keys, **changes, "additional_parameters": keys.get("additional_parameters")}
    beaten = options_that_beat(changes, changed)
    kept = {option: value for option, value in _take_options(changed).items() if option not in beaten}
    added = {_option(name): value for name, value in changes.get("additional_parameters", {}).items()}
    return {**changed, "additional_parameters": kept | added}


def variables_that_serve(keys: Mapping[str, Any], env: Mapping[str, str]) -> list[str]:
    """The `SBATCH_*` variables that have a say in the job."""
    folded = as_keys(keys, env)
    hidden = variables_to_hide(folded["additional_parameters"])

    def serves(variable: str) -> bool:
        if key := _DEFAULTS.get(variable):
            return minutes(env[variable]) == minutes(folded.get(key))
        return variable not in hidden or as_keys(keys, {**env, variable: ""}) != folded

    return sorted(name for name in env if name.startswith("SBATCH_") and serves(name))


def variables_to_hide(additional_parameters: Mapping[str, object]) -> list[str]:
    """The variables that sbatch must not see, since they would beat the script, which has their outcome."""
    given = (f"SBATCH_{option.upper().replace('-', '_')}" for option in additional_parameters)
    return sorted({*_VARIABLES, *_NEVER_FOR_SBATCH, *given})


def minutes(time: object) -> object:
    """A time in any of SLURM's forms, in whole minutes as SLURM rounds it. Anything else stays as it is."""
    if str(time).lower() in ("infinite", "unlimited"):
        return 0
    if (match := _TIME.fullmatch(str(time))) is None:
        return time
    days, first, second, third = (int(each or 0) for each in match.groups())
    if match[1] is None and match[4] is None:
        return math.ceil(first + second / 60)
    return math.ceil((days * 24 + first) * 60 + second + third / 60)


def gpu_entries(gres: object) -> list[str]:
    """The entries of a `gres` that ask for whole GPUs, without their prefix."""
    entries = (each.strip().removeprefix("gres/").removeprefix("gres:") for each in str(gres).split(","))
    return [entry for entry in entries if entry.partition(":")[0] == "gpu"]


def _option(name: object) -> str:
    option = str(name).replace("_", "-").lstrip("-")
    if not re.fullmatch(r"[a-z][a-z0-9-]*", option):
        raise UsageError(
            f"{name!r} in additional_parameters is no sbatch option. Use a long name, like mail-type."
        )
    return _ALIASES.get(option, option)


def _keys_of(option: str) -> set[str]:
    """The keys whose place an option takes."""
    renamed = {**_NUMBERS, **_TOTALS, "signal": "signal_delay_s", "job-name": "name", "mem": "mem_gb"}
    return {option.replace("-", "_"), renamed.get(option, option)}


def _take_options(keys: dict[str, Any]) -> dict[str, Any]:
    """Those in `additional_parameters`, and those that `_take_from_setup` takes."""
    options = {_option(name): value for name, value in (keys.get("additional_parameters") or {}).items()}
    options |= _take_from_setup(keys)
    if gpus := re.fullmatch(r"gres[/:]gpu[:=]([^,]+)", str(options.get("tres-per-task"))):
        del options["tres-per-task"]
        options["gpus-per-task"] = gpus[1].replace("=", ":")
    return options


def _take_from_setup(keys: dict[str, Any]) -> dict[str, str]:
    """Take the options that we act on out of the `#SBATCH` lines that `setup` begins with."""
    options: dict[str, str] = {}

    def take(found: re.Match[str]) -> str:
        name, value = found[1] or found[2], found[3].strip("\"'")
        option = _ALIASES.get(name, name)
        # Not `ntasks` or a range of nodes, which only make a job larger than its runs need.
        is_ours = option in (*_NUMBERS, *_TEXTS, *_RESERVED, *_ALSO_ACTED_ON)
        if not is_ours or (option == "nodes" and not value.isdecimal()):
            return found[0]
        options[option] = value
        return ""

    entries = keys.get("setup")
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        return options
    header, commands = script.split_setup(entries)
    for number, line in enumerate(header):
        if line.startswith("#SBATCH"):
            given, mark, comment = line.partition(" #")
            header[number] = _IN_A_LINE.sub(take, given) + mark + comment
    if options:
        keys["setup"] = [line for line in header if not re.fullmatch("#SBATCH *(#.*)?", line)] + commands
    # In a header that was pasted from a script, `--array` was that script's way to sweep.
    return {option: value for option, value in options.items() if option not in _RESERVED}


def _set(keys: dict[str, Any], option: str, value: object) -> None:
    if value is None or value is False:  # it removes the option, whatever would set it
        keys["additional_parameters"][option] = None
    elif option in _RESERVED:
        raise UsageError(f"additional_parameters cannot set --{option}: {_RESERVED[option]}.")
    elif option in _NUMBERS:
        keys[_NUMBERS[option]] = value
    elif option in _TOTALS:
        keys[_TOTALS[option]] = _per_node(option, value, keys.get("nodes", 1))
    elif option in _TEXTS:
        keys[option.replace("-", "_")] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if option == "mem":
            keys["mem_gb"] = None
    elif option == "exclusive":
        keys[option] = True if value in ("", "1", "exclusive") else value
    elif option == "signal":  # the supervisors take the notice, so only its time counts
        keys["signal_delay_s"] = str(value).partition("@")[2] or 60
    else:
        keys["additional_parameters"][option] = value


def _per_node(option: str, value: object, nodes: object) -> str:
    kind, colon, count = str(value).rpartition(":")
    if not (count.isdecimal() and str(nodes).isdecimal() and int(str(nodes))) or int(count) % int(str(nodes)):
        raise UsageError(
            f"--{option}={value} does not divide among {nodes} nodes. "
            f"Take it out of additional_parameters, and set hydra.launcher.{_TOTALS[option]}."
        )
    return f"{kind}{colon}{int(count) // int(str(nodes))}"


def _goes_with_the_gpus(keys: Mapping[str, Any], option: str, value: str) -> bool:
    """Whether a variable's option neither asks for GPUs again, nor needs some where there are none."""
    has_gpus = any(map(keys.get, _GPU_KEYS)) or bool(gpu_entries(keys.get("gres")))
    if option.endswith("per-gpu"):
        return has_gpus
    asks_for_gpus = option.startswith("gpus") or (option == "gres" and gpu_entries(value))
    return not (asks_for_gpus and (has_gpus or keys.get("gpus_per_node") == 0))


def _move_gpu_type_to_gres(keys: dict[str, Any]) -> None:
    """Turn `h100:4` into a count, and a `gres` that names the type."""
    kinds = set()
    for key in _GPU_KEYS:
        if typed := re.fullmatch(r"([^:,]+):([1-9]\d*)", str(keys.get(key))):
            kinds.add(typed[1])
            keys[key] = int(typed[2])
    if len(kinds) > 1:
        raise UsageError("hydra.launcher.gpus_per_node and gpus_per_task name two GPU types. Give only one.")
    kind, gres = "".join(kinds), keys.get("gres") or ""
    in_gres = re.search(r"\bgpu:([^:,]+):", gres)
    if kind and in_gres and in_gres[1] != kind:
        raise UsageError(f"hydra.launcher.gres={gres} contradicts the GPU type {kind}. Give only one.")
    if not kind or in_gres or not str(keys["tasks_per_node"]).isdecimal():
        return
    keys["gres"], had_count = re.subn(r"\bgpu:(?=\d+(,|$))", lambda _: f"gpu:{kind}:", gres)
    if not had_count:
        count = keys.get("gpus_per_node") or keys["gpus_per_task"] * int(keys["tasks_per_node"])
        keys["gres"] = ",".join(filter(None, [gres, f"gpu:{kind}:{count}"]))

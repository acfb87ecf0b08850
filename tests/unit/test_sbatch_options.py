"""An option that we act on means the same as a key, in `additional_parameters`, in `setup` or as a variable."""

import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.sweep.plan import layout, presets, sbatch_options, validation
from dist_runtime.sweep.submit import sbatch_request


def request(env=None, options=None, **keys):
    keys = {"submitit_folder": "/s/%j", "name": "app", "additional_parameters": options, **keys}
    settings = validation.parse_settings(keys, env)
    shape, place = layout.plan_layout(settings), sbatch_request.Place(SweepRecord(Path("/s")), "/", "python")
    return shape, sbatch_request.make_request(settings, shape, (1, 1), place, []).directives


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"gpus_per_node": 0, "gres": "gpu:1"}, {"gres": "gpu:1"}),
        ({"partition": "", "gres": ""}, {}),
        ({"options": {"gpus": 1}}, {"gpus_per_node": 1}),
        ({"options": {"gpus": "v100:4", "nodes": 2}}, {"nodes": 2, "gres": "gpu:v100:2"}),
        (
            {"options": {"gpus-per-task": "a40:1"}, "tasks_per_node": 2},
            {"gres": "gpu:a40:2", "tasks_per_node": 2},
        ),
        ({"gpus_per_node": "h100:4"}, {"gres": "gpu:h100:4"}),
        ({"gpus_per_node": "h100:4", "gres": "nvme:1,gpu:4"}, {"gres": "nvme:1,gpu:h100:4"}),
        ({"gpus_per_task": "a40:1", "gres": "gpu:2"}, {"gpus_per_task": 1, "gres": "gpu:a40:2"}),
        ({"options": {"tres-per-task": "gres/gpu:a40=1"}}, {"gres": "gpu:a40:1"}),
        ({"setup": ["#SBATCH --tres-per-task=gres/gpu:2"]}, {"gpus_per_task": 2}),
        ({"options": {"tasks_per_node": 4}}, {"tasks_per_node": 4}),
        ({"options": {"exclude": ["n1", "n2"]}}, {"exclude": "n1,n2"}),
        ({"account": 12345, "mem_per_cpu": 4000}, {"account": "12345", "mem_per_cpu": "4000"}),
        (
            {"setup": ["", "# GPUs\n#SBATCH --gres=gpu:2\n\n#SBATCH -A lab\nmkdir -p /scratch/me\n"]},
            {"gres": "gpu:2", "account": "lab"},
        ),
        (
            {"env": {"SBATCH_GPUS": "1"}, "gres": "gpumem:20g"},
            {"gpus_per_node": 1, "gres": "gpumem:20g"},
        ),
        ({"options": {"ntasks": 4}, "nodes": 2}, {"nodes": 2, "tasks_per_node": 2}),
        ({"options": {"signal": "SIGUSR1@90"}}, {"signal_delay_s": 90}),
        ({"options": {"signal": "B:TERM"}}, {"signal_delay_s": 60}),
        ({"options": {"time": "00:02:00"}}, {"timeout_min": 2}),
        ({"options": {"exclusive": ""}, "gpus_per_node": 2}, {"exclusive": True, "gpus_per_node": 2}),
        (
            {"setup": ["#SBATCH -t 0:02:00", "#SBATCH --gres=gpu:2 # two"]},
            {"timeout_min": 2, "gres": "gpu:2"},
        ),
        (
            {"env": {"SBATCH_ACCOUNT": "a", "SBATCH_PARTITION": "p"}, "account": "b"},
            {"account": "b", "partition": "p"},
        ),
        ({"env": {"SBATCH_GRES": "gpu:2", "SBATCH_CPUS_PER_GPU": "3"}}, {"gres": "gpu:2", "cpus_per_gpu": 3}),
        ({"env": {"SBATCH_GRES": "gpu:2"}, "gpus_per_node": 4}, {"gpus_per_node": 4}),
        ({"env": {"SBATCH_MEM_PER_CPU": "1G", "SBATCH_CPUS_PER_GPU": "3"}, "mem_gb": 4}, {"mem_gb": 4}),
    ],
    ids=str,
)
def test_it_is_the_same_job(written, clean):
    assert request(**written) == request(**clean)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        (90, 90),
        ("1:30", 2),
        ("02:00:01", 121),
        ("1-2", 1560),
        ("1-0:30", 1470),
        ("0-0:0:1", 1),
        ("UNLIMITED", 0),
    ],
)
def test_slurms_forms_of_a_time(time, minutes):
    assert sbatch_options.minutes(time) == minutes


def test_the_notice_fits_the_shortest_limit():
    assert request(options={"time": "00:02:00"})[1]["signal"] == "USR2@30"
    assert request(options={"time-min": 3})[1]["signal"] == "USR2@45"


def test_a_setup_line_keeps_the_options_that_we_do_not_act_on():
    lines = ["#SBATCH --requeue --signal=USR1@90 -n 16 --nodes=1-2 -t2 # --mem=1G", "true", "#SBATCH -N 2"]
    keys = sbatch_options.as_keys({"setup": lines}, {})
    assert keys["setup"] == ["#SBATCH --requeue -n 16 --nodes=1-2 # --mem=1G", *lines[1:]]
    assert (keys["signal_delay_s"], keys["timeout_min"], keys.get("mem")) == ("90", 2, None)


def test_the_commands_in_a_block_of_setup_stay_as_they_are():
    block = "#SBATCH --reservation=lab -t 5 -a 0-3\nmkdir -p /scratch/me\n#SBATCH\ntar -xf d.tar -C /tmp"
    assert "\n".join(sbatch_options.as_keys({"setup": [block]}, {})["setup"]) == block.replace(
        " -t 5 -a 0-3", ""
    )


def test_a_node_that_is_shared_with_the_users_own_jobs_has_a_cpu_for_each_rank():
    assert request(exclusive="user", gpus_per_node=4)[1]["ntasks-per-node"] == 4


def test_a_part_of_a_gpu_is_a_gpu():
    shape, directives = request(gres="shard:1")
    assert (shape.device, shape.world_size, directives["gres"]) == ("cuda", 1, "shard:1")
    assert "gpus-per-node" not in directives


def test_tasks_without_ntasks_per_node():
    assert request(options={"ntasks-per-node": None}, tasks_per_node=2)[1]["ntasks"] == 2


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"options": {"ntasks-per-node": None}, "tasks_per_node": 2, "nodes": 2}, "Delete that line"),
        ({"options": {"gpus": 3}, "nodes": 2}, "set hydra.launcher.gpus_per_node"),
        ({"gpus_per_node": "h100:0"}, "hydra.launcher.gpus_per_node"),
        ({"gpus_per_node": "h100:4", "gres": "gpu:a100:4"}, "contradicts the GPU type h100"),
        ({"options": {"ntasks": 8, "ntasks-per-node": 4}}, "--ntasks=8 contradicts --ntasks-per-node=4"),
        ({"gpus_per_node": "h100:4", "gpus_per_task": "a40:1"}, "two GPU types"),
        ({"options": {"time": "soon"}}, "hydra.launcher.timeout_min"),
        ({"options": {"signal": "USR1@soon"}}, "hydra.launcher.signal_delay_s"),
        ({"gpus_per_node": "h100"}, "hydra.launcher.gpus_per_node"),
    ],
)
def test_refusals(written, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        request(**written)


@pytest.mark.parametrize(
    "preset",
    [
        {"additional_parameters": {"time": "00:15:00", "mem": "1G", "qos": "low"}},
        {"setup": ["#SBATCH -t 15 --mem=1G --qos=low", "module load cuda"]},
    ],
)
@pytest.mark.parametrize("time", [{"timeout_min": 600}, {"additional_parameters": {"time": "10:00:00"}}])
def test_what_resume_changes_beats_the_presets_options(preset, time):
    keys = sbatch_options.with_changes(preset, {"mem_gb": 8, **time})
    options = keys.pop("additional_parameters")
    assert request(None, options, **keys)[1] == request(timeout_min=600, mem_gb=8, qos="low")[1]


def test_a_key_on_the_command_line_that_an_option_beats_is_named():
    launcher = {"additional_parameters": {"time": 15, "qos": "low"}, "setup": ["#SBATCH -A lab"]}
    given = [f"hydra.launcher.{key}" for key in ("timeout_min=600", "account=mine", "name=${hydra.job.id}")]
    config = OmegaConf.create({"hydra": {"launcher": launcher, "overrides": {"hydra": given}}})
    account, time = presets.beaten_overrides(config)
    assert ("account=lab" in account, "timeout_min has no effect" in time) == (True, True)


def test_only_the_variables_that_no_key_beats_serve():
    names = {"ACCOUNT": "other", "PARTITION": "grace", "TIMELIMIT": "7", "JOB_NAME": "app", "EXPORT": "NONE"}
    env = {f"SBATCH_{name}": value for name, value in names.items()}
    serving = sbatch_options.variables_that_serve({"account": "lab", "timeout_min": 15, "name": "app"}, env)
    assert serving == ["SBATCH_EXPORT", "SBATCH_JOB_NAME", "SBATCH_PARTITION"]


@pytest.mark.parametrize("arguments", [["--ntasks=8"], ["--label", "-n", "8"], ["-N1"], ["--nodes", "3"]])
def test_counts_in_srun_args_must_be_the_layouts(arguments):
    with pytest.raises(UsageError, match="where the layout needs 2"):
        request(nodes=2, srun_args=arguments)
    assert request(nodes=2, srun_args=["-n2", "--nodes=2", "nice", "-n", "5"])[0].tasks == 2

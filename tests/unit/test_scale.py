import subprocess
import sys

import pytest

from support import ROOT

# In a process of its own, since supervisors take over its signals.
SIMULATE = """
import pathlib, resource, sys
from benchmarks import simulation

def lead_with_few_files(context, lead=simulation._lead):
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    lead(context)

simulation._lead = lead_with_few_files
costs = simulation.Simulation(pathlib.Path(sys.argv[1]), 64).run(sys.argv[2], idle_s=0)
print(sum(cost.slurm_calls for cost in costs.values()))
"""


@pytest.mark.parametrize("ending", ["notice", "lost leader"])
def test_512_ranks_meet_restart_and_end_with_a_few_calls_to_slurm_and_a_few_files(tmp_path, ending):
    answer = subprocess.check_output([sys.executable, "-c", SIMULATE, tmp_path, ending], cwd=ROOT)
    assert 2 <= int(answer) < 16
    files = sorted(path.name for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["calls", "closed-7-0", "failure.log", "status.json"]

"""`bench.py --trl`: GRPO on a single-turn image task, in baselines.py and in TRL's trainer."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from vldac_lib.benchmarks.timing import Result, time_process, time_training, write_preset
from vldac_lib.benchmarks.workloads import Workload
from vldac_lib.errors import UsageError
from vldac_lib.reporting.records import read_json

GROUP_SIZE = 8
ONE_TURN_ENV = "vldac_lib.simulators.workload:OneTurn-v0"
FIND_MODULES_CODE = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"


def check_trl_python(python: str) -> None:
    """Raise `UsageError` unless the interpreter `python` can import both TRL and vldac."""
    command = [python, "-P", "-c", FIND_MODULES_CODE, "trl", "vldac_lib"]
    if not shutil.which(python) or subprocess.run(command).returncode != 0:
        raise UsageError(f"--trl {python} is not a Python with both TRL and vldac installed; `make bench-trl` has one.")


def compare_with_trl(workload: Workload, python: str) -> Result:
    """Time groups of `GROUP_SIZE` replies to one frame, with KL and one epoch. Neither first batch is timed.

    Args:
        python: The interpreter that runs trl_job.py.
    """
    one_turn_workload = replace(workload, env=ONE_TURN_ENV, frames=1, rollout_steps=1, updates=workload.updates + 1)
    config = replace(one_turn_workload.make_config(), epochs=1, temperature=1.0, minibatch_size=workload.num_envs)
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--method", "grpo", "--group-size", GROUP_SIZE, "--config", write_preset(config, Path(directory))]
        vldac_timing = time_training("baselines", flags, Path(directory, "run"), untimed_updates=1)

        settings_path = Path(directory, "settings.json")
        timing_path = Path(directory, "timing.json")
        settings_path.write_text(json.dumps(vars(config)))
        time_process("trl_job.py", [python, "-P", "-m", "vldac_lib.benchmarks.trl_job", settings_path, timing_path])
        trl_timing = read_json(timing_path)
    speedup = vldac_timing["steps_per_second"] / trl_timing["steps_per_second"]
    return {"speedup_over_trl": speedup, "vldac": vldac_timing, "trl": trl_timing}

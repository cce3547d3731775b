"""Environment steps per second of vldac.py beside a plain one-environment loop, and the times of the other commands.

    python bench.py [--json]
    python bench.py --suite workloads
    python bench.py --dwell frozenlake

The default workload is the paper's shape: four frames at 256 px, a 238-token instruction, a 32-token reply, LoRA on
every projection, KL on and two PPO epochs, with the model and precision of this machine's preset.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import tyro

from vldac_lib.benchmarks.formatting import describe_result
from vldac_lib.benchmarks.suites import SuiteName, run_suite, time_workload
from vldac_lib.benchmarks.timing import Result
from vldac_lib.benchmarks.trl_comparison import check_trl_python, compare_with_trl
from vldac_lib.benchmarks.workloads import Workload
from vldac_lib.cli import run_command
from vldac_lib.errors import UsageError
from vldac_lib.settings import check_types_and_bounds


@dataclass
class BenchConfig:
    """Time vldac.py beside a plain one-environment loop."""

    json: bool = False
    """Print one JSON object, and all else on stderr."""
    suite: SuiteName | None = None
    """workloads: smaller and larger ones too. features: an update in each reply format, context, method and
    environment. commands: start-up, resume, evaluation, export and the report."""
    only: tuple[str, ...] = ()
    """Time only these rows of the suite."""
    dwell: str | None = None
    """Instead, time one of Dwell's imagined steps against a real one, in this environment."""
    trl: str | None = None
    """Instead, time GRPO on a single-turn image task beside TRL's trainer. Names a Python with TRL and vldac."""
    workload: tyro.conf.OmitArgPrefixes[Workload] = field(default_factory=Workload)

    def validate(self) -> None:
        check_types_and_bounds(self.workload)
        selected_benchmarks = [value for value in (self.suite, self.dwell, self.trl) if value]
        if len(selected_benchmarks) > 1:
            raise UsageError("--suite, --dwell and --trl are separate benchmarks; choose one.")
        if self.trl:
            check_trl_python(self.trl)


def run_single_benchmark(options: BenchConfig) -> Result:
    if options.dwell:
        from vldac_lib.benchmarks.dwell_steps import time_dwell_steps

        return time_dwell_steps(["--env", options.dwell, *options.workload.get_common_flags()])
    if options.trl:
        return compare_with_trl(options.workload, options.trl)
    return time_workload(options.workload)


def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(BenchConfig, args=argv)
    options.validate()

    from vldac_lib.benchmarks.machine import measure_machine  # imports torch

    machine = measure_machine()
    peak_rate = machine.get("gflops_per_second")
    text_stream = sys.stderr if options.json else sys.stdout
    print(f"{machine['device']}, {machine['threads']} threads", file=text_stream)

    if options.suite:
        result: Result = {"rows": {}}
        for name, row in run_suite(options.suite, options.workload, options.only):
            result["rows"][name] = row
            print(f"{name}: {describe_result(row, peak_rate)}", file=text_stream)
    else:
        result = run_single_benchmark(options)
        print(describe_result(result, peak_rate), file=text_stream)
    if options.json:
        print(json.dumps(result | machine))


if __name__ == "__main__":
    run_command(main)

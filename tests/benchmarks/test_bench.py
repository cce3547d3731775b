"""bench.py, and the GPU checks at toy size."""

import json
import os

import gpu_checks
import pytest
from helpers import ROOT, start_script, wait_for_success

from vldac_lib.benchmarks.formatting import describe_result
from vldac_lib.commands import bench
from vldac_lib.errors import UsageError


def run_bench(*flags):
    return wait_for_success(start_script("bench.py", *flags))


def test_bench_gives_both_loops_the_same_work(smolvlm):
    size_flags = ["--num-envs", 2, "--rollout-steps", 3, "--plain-steps", 2, "--image-size", 32, "--reply-tokens", 5]
    result = json.loads(run_bench("--json", "--model", smolvlm, *size_flags))
    vldac_timing = result["vldac"]
    plain_timing = result["plain"]
    assert vldac_timing["prompt_tokens"] == plain_timing["prompt_tokens"]
    assert vldac_timing["reply_tokens"] == plain_timing["reply_tokens"] == 5
    assert vldac_timing["frames_encoded"] == 2 * (3 + 1)  # each environment's first frame, and one per step

    expected_speedup = (6 / vldac_timing["seconds"]) / (2 / plain_timing["seconds"])
    assert result["speedup_over_plain"] == pytest.approx(expected_speedup)
    assert result["work_ratio"] > 2
    assert min(vldac_timing["shares"].values()) > 0
    assert sum(vldac_timing["shares"].values()) < 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plain-steps", "0"], "--plain-steps is 0"),
        (["--suite", "features", "--dwell", "frozenlake"], "choose one"),
        (["--suite", "workloads", "--only", "5 worlds"], "--only names 5 worlds; the rows are .*'4 worlds'"),
        (["--trl", "no-such-python"], "--trl no-such-python is not a Python with both TRL and vldac"),
    ],
)
def test_bench_names_an_invalid_flag(flags, message):
    with pytest.raises(UsageError, match=message):
        bench.main(flags)


def test_the_speedup_limit_is_the_speedup_at_the_peak_matrix_rate():
    vldac_timing = {"steps_per_second": 1.5, "gflops_per_second": 50, "shares": {"sampling": 0.25, "update": 0.5}}
    result = {"speedup_over_plain": 6, "vldac": vldac_timing, "plain": {}}
    expected = "1.5 steps/s, 6.0 x plain, 25% of the matrix rate, limit 24 x; sampling 25%, update 50%"
    assert describe_result(result, 200) == expected


@pytest.mark.slow
def test_bench_times_a_feature(smolvlm):
    assert "grpo: " in run_bench("--model", smolvlm, "--num-envs", 4, "--suite", "features", "--only", "grpo")


@pytest.mark.slow
def test_bench_times_the_other_commands(smolvlm):
    flags = ["--model", smolvlm, "--num-envs", 4, "--suite", "commands", "--only", "report.py, 10,000 updates"]
    rows = json.loads(run_bench(*flags, "--json"))["rows"]
    assert len(rows) == 2
    assert all(row["seconds"] > 0 for row in rows.values())


@pytest.mark.slow
def test_bench_times_real_and_imagined_dwell_steps():
    result = json.loads(run_bench("--dwell", "frozenlake", "--num-envs", 2, "--json"))
    assert result["slots"] == 16
    assert result["imagined_ms"] > 0
    assert result["images_encoded_a_step"] < 1


@pytest.mark.parametrize(
    ("speedup", "steps_per_second", "expected"),
    [
        (20, 10, True),  # beside a plain loop of 0.5 steps/s: exactly both targets
        (30, 12, True),
        (19.9, 40, False),  # fast only because the device is
        (99, 9.9, False),  # far ahead only because the plain loop is slow
        (2, 1, False),
    ],
)
def test_the_gpu_speed_target_needs_both_the_speedup_and_the_throughput(speedup, steps_per_second, expected):
    bench_result = {"speedup_over_plain": speedup, "vldac": {"steps_per_second": steps_per_second}}
    assert gpu_checks.meets_speed_target(bench_result) is expected


@pytest.mark.slow
def test_the_gpu_checks_run_at_toy_size():
    variables = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    result = json.loads(wait_for_success(start_script("tests/gpu_checks.py", env=variables)))
    for name in ("tests", "memory", "learning"):
        assert result[name]["passed"] is True, name

    speed = result["speed"]
    vldac_timing = speed["vldac"]
    plain_timing = speed["plain"]
    assert speed["passed"] is None
    assert vldac_timing["steps"] == 2 * 4  # environments times rollout steps
    assert plain_timing["steps"] == 2
    assert vldac_timing["prompt_tokens"] == plain_timing["prompt_tokens"]
    assert vldac_timing["reply_tokens"] == plain_timing["reply_tokens"] == 32
    assert vldac_timing["seconds"] > 0
    assert plain_timing["seconds"] > 0
    assert speed["speedup_over_plain"] == pytest.approx((8 / vldac_timing["seconds"]) / (2 / plain_timing["seconds"]))

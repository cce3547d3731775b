"""The commands as users run them: in their own processes, interrupted, and with invalid arguments."""

import os
import signal
from dataclasses import replace

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    assert_runs_are_identical,
    count_logged_updates,
    make_tiny_config,
    read_jsonl,
    resume_run,
    start_python,
    start_script,
    wait_until,
    write_settings_file,
)

import vldac
from vldac_lib import checkpoint
from vldac_lib.files import get_temporary_path
from vldac_lib.run_directory import STATE_FILE

COMMANDS = ["vldac", "baselines", "vagen", "dwell", "imitate", "eval", "report", "tables", "bench"]
SLOW_IMPORTS = {"torch", "transformers", "matplotlib", "scipy.stats"}


@pytest.fixture
def config(smolvlm):
    return make_tiny_config(smolvlm, env="toy_envs:LongColors-v0")


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


def start_endless_run(config, run_directory, *flags, **options):
    settings_path = write_settings_file(config, run_directory.parent)
    run_flags = ["--config", settings_path, "--out", run_directory, "--total-steps", 10**6]
    return start_script("vldac.py", *run_flags, *flags, **options)


def count_saved_updates(run_directory):
    return checkpoint.load_checkpoint(run_directory)["progress"]["update"]


def assert_resumes_exactly(config, run_directory):
    update_count = count_logged_updates(run_directory) + 2
    total_steps = update_count * config.num_envs * config.rollout_steps
    resume_run(run_directory, "--total-steps", total_steps)
    whole_directory = vldac.train(replace(config, out=f"{run_directory}-whole", total_steps=total_steps))
    assert_runs_are_identical(run_directory, whole_directory)


def suspend_during_save(process, run_directory):
    """Leave `process` stopped while the checkpoint of its third or a later update is incomplete."""
    temporary_path = get_temporary_path(run_directory / STATE_FILE)
    while True:
        wait_until(lambda: count_logged_updates(run_directory) >= 3 and temporary_path.exists(), process)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if temporary_path.exists():
            return
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("signal_number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_exits(signal_number, config, run_directory):
    process = start_endless_run(config, run_directory)
    wait_until(lambda: count_logged_updates(run_directory) >= 3, process)
    workers = psutil.Process(process.pid).children()
    assert workers
    process.send_signal(signal_number)
    _, stderr = process.communicate(timeout=60)

    assert process.returncode == 128 + signal_number
    assert "Continue with --resume" in stderr
    assert "Traceback" not in stderr
    assert not any(worker.is_running() for worker in workers)
    assert count_saved_updates(run_directory) == count_logged_updates(run_directory)
    assert_resumes_exactly(config, run_directory)


def test_sigkill_during_a_save_loses_only_that_update(config, run_directory):
    process = start_endless_run(config, run_directory, "--checkpoint-seconds", 0)
    suspend_during_save(process, run_directory)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=60)  # the workers share its stderr, so this also waits for them to exit

    assert workers
    assert count_saved_updates(run_directory) == count_logged_updates(run_directory) - 1
    assert_resumes_exactly(config, run_directory)


def test_an_environment_that_keeps_failing_stops_the_run_by_name_with_a_checkpoint(config, run_directory):
    variables = os.environ | {"FAULT": "exit"}
    process = start_endless_run(config, run_directory, "--env", "toy_envs:AlwaysFaulty-v0", env=variables)
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == 1
    assert "error: the environment toy_envs:AlwaysFaulty-v0 failed 5 times" in stderr
    assert count_saved_updates(run_directory) == count_logged_updates(run_directory) > 0
    assert read_jsonl(run_directory / "metrics.jsonl")[-1]["restarts"] > 0


@pytest.mark.parametrize(
    ("script_name", "arguments", "message"),
    [
        ("vldac.py", ["--env", "minworld"], "short name such as miniworld"),
        ("vldac.py", ["--model", "./no/such/model"], "cannot be loaded"),
        ("eval.py", ["no-such-run"], "is not a run directory"),
    ],
)
def test_a_usage_error_exits_with_status_2_and_one_line_and_leaves_no_files(script_name, arguments, message, tmp_path):
    output_flags = ["--out", tmp_path / "run"] if script_name == "vldac.py" else []
    process = start_script(script_name, *arguments, *output_flags)
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == 2
    assert message in stderr
    assert stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flag", "expected_status"), [("--help", 0), ("--no-such-flag", 2)])
@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_an_unknown_flag_need_no_slow_import(command, flag, expected_status):
    if flag == "--help" and torch.cuda.is_available():
        pytest.skip("with a GPU, torch determines which preset's defaults --help shows")
    process = start_python("-X", "importtime", ROOT / f"{command}.py", flag)
    _, stderr = process.communicate()
    imported_modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert process.returncode == expected_status
    assert "tyro" in imported_modules
    assert imported_modules.isdisjoint(SLOW_IMPORTS)

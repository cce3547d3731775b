"""Comparing a run's base and tuned model: export, serve each model, run the harness, and pair the scores."""

import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vldac_lib.agent_loader import load_adapter_config
from vldac_lib.config import SamplerName
from vldac_lib.errors import RunError, UsageError
from vldac_lib.harnesses.balrog import BalrogHarness
from vldac_lib.harnesses.base import Harness
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.harnesses.lmms import LmmsEvalHarness
from vldac_lib.harnesses.processes import POLL_INTERVAL_SECONDS, exit_on_sigterm, start_process
from vldac_lib.harnesses.proxy import RecordingProxy
from vldac_lib.harnesses.server import HOST, select_engine, serve_model
from vldac_lib.merge import export_merged_model
from vldac_lib.reporting.comparisons import COMPARISON_HEADER, format_comparison_rows, format_comparison_title
from vldac_lib.reporting.formatting import format_markdown_table
from vldac_lib.run_directory import read_adapter_step

REPORTED_LOG_LINES = 3


def check_harness(harness: HarnessConfig, sampler: SamplerName = "auto") -> None:
    """Raise `UsageError` if `harness` cannot run its tasks, or `sampler` has no server. No model or data is loaded."""
    if bool(harness.lmms_eval) == bool(harness.balrog):
        raise UsageError("name one of --lmms-eval and --balrog.")
    _make_harness(harness, seed=0, blind=False).check_tasks()
    select_engine(sampler)


def compare_models(
    harness_config: HarnessConfig,
    run_directory: str | None,
    seed: int,
    blind: bool,
    sampler: SamplerName,
    checkpoint: str = "last",
    model: str = "",
) -> dict[str, Any]:
    """Return the comparison, and save it with the harness's output in a new directory under `run_directory`/benchmarks.

    Args:
        seed: Selects BALROG's episodes.
        blind: Replace every image that the harness sends with a black one.
        sampler: Selects the server.
        checkpoint: The adapter of the tuned model: "last", "best" or a step.
        model: The location of the run's base model, if it has moved.
    """
    if not run_directory or bool(harness_config.lmms_eval) == bool(harness_config.balrog):
        raise UsageError("name a run directory, and one of --lmms-eval and --balrog.")
    config = load_adapter_config(run_directory)
    engine = select_engine(sampler)
    adapter_step = read_adapter_step(Path(run_directory), checkpoint)
    harness = _make_harness(harness_config, seed, blind)
    check_harness(harness_config, sampler)
    output_directory = _make_output_directory(Path(run_directory), harness.name)
    print(f"The harness's output goes to {output_directory}", file=sys.stderr)

    merged_directory = output_directory / "merged"
    model_names = {"base": model or config.model, "tuned": str(merged_directory)}
    request_counts = {}
    with exit_on_sigterm():
        try:
            export_merged_model(run_directory, merged_directory, checkpoint=checkpoint, model_name=model)
            for variant, model_name in model_names.items():
                print(f"Scoring the {variant} model", file=sys.stderr)
                with (
                    serve_model(model_name, config.dtype, engine, output_directory / f"{variant}-server.log") as port,
                    RecordingProxy(port, model_name, engine, blind) as proxy,
                ):
                    log_path = output_directory / f"{variant}.log"
                    for command in harness.build_commands(proxy.url, output_directory / variant):
                        run_harness_command(command, log_path, proxy, harness.working_directory)
                request_counts[variant] = {"requests": len(proxy.image_counts), "images": sum(proxy.image_counts)}
        finally:
            shutil.rmtree(merged_directory, ignore_errors=True)

    result = {
        "harness": harness.name,
        "model": config.model,
        "step": adapter_step,
        "checkpoint": checkpoint,
        "seed": seed,
        "blind": blind,
        "settings": asdict(harness_config),
        "sent": request_counts,
        "metrics": harness.compute_metrics(output_directory),
    }
    (output_directory / "comparison.json").write_text(json.dumps(result, indent=1))
    return result


def describe_comparison(result: dict[str, Any]) -> str:
    """Return the result of `compare_models` as a title and a Markdown table."""
    table = format_markdown_table(COMPARISON_HEADER, format_comparison_rows(result))
    return f"{format_comparison_title(result)}\n\n{table}"


def run_harness_command(
    command: list[str], log_path: Path, proxy: RecordingProxy, working_directory: Path | None
) -> None:
    """Run `command` to its end, or until a request to `proxy` fails. Raise `RunError` unless all requests succeed."""
    # The user's HTTP proxy, if there is one, must not receive the requests to the loopback interface.
    user_no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    no_proxy = f"{HOST},{user_no_proxy}" if user_no_proxy else HOST
    variables = {**os.environ, "no_proxy": no_proxy, "NO_PROXY": no_proxy}
    with start_process(command, log_path, cwd=working_directory, env=variables) as process:
        while process.poll() is None and not proxy.failures:
            time.sleep(POLL_INTERVAL_SECONDS)

    if proxy.failures:
        raise RunError(
            f"a request failed, which would count as a wrong answer: {proxy.failures[0]}. See {log_path.parent}."
        )
    if process.returncode != 0 or not proxy.image_counts:
        log_lines = log_path.read_text(errors="replace").strip().splitlines()
        raise RunError("\n".join([f"the harness failed. {log_path} ends:", *log_lines[-REPORTED_LOG_LINES:]]))


def _make_harness(harness_config: HarnessConfig, seed: int, blind: bool) -> Harness:
    if harness_config.balrog:
        return BalrogHarness(harness_config, seed, blind)
    return LmmsEvalHarness(harness_config)


def _make_output_directory(run_directory: Path, harness_name: str) -> Path:
    parent_directory = run_directory / "benchmarks"
    prefix = f"{harness_name}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        parent_directory.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=prefix, dir=parent_directory)).resolve()
    except OSError as error:
        raise UsageError(f"cannot write the harness's output in {run_directory} ({error.strerror}).") from None

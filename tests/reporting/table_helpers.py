"""Run directories without a model, and a replacement for the subprocesses of tables.py that writes them."""

import contextlib
import io
import json
import uuid
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
import yaml

from vldac_lib import scripts
from vldac_lib.cli import parse_config
from vldac_lib.errors import RunError
from vldac_lib.reporting.table_jobs import Job
from vldac_lib.reporting.table_settings import load_config_class
from vldac_lib.reporting.table_specs import TrainingSpec
from vldac_lib.run_directory import format_run_config, read_adapter_step, read_raw_settings
from vldac_lib.settings import get_resumable_settings

HARNESS_METRIC = {"base": 0.25, "tuned": 0.5, "difference": 0.25, "ci95": [0.1, 0.4], "pairs": 40}


def write_adapter(run_directory, step, name="adapter"):
    (run_directory / name).mkdir(parents=True, exist_ok=True)
    path = run_directory / name / "adapter_model.safetensors"
    safetensors.numpy.save_file({"weight": np.zeros(1)}, path, {"step": str(step)})


def write_run(script_path, flags, tasks=None):
    """Write the finished run that the script would train with `flags`, and return its config."""
    config_class = load_config_class(TrainingSpec("", "", script_path=script_path))
    with contextlib.redirect_stdout(io.StringIO()):
        config = parse_config(config_class, [str(flag) for flag in flags])
    digest = scripts.compute_digest(script_path)
    is_fork = digest != scripts.read_released_digests()[config.base_script]
    resumable_settings = get_resumable_settings(config_class)
    script = scripts.ScriptRecord(script_path.stem, config.base_script, digest, is_fork, None, resumable_settings)

    run_directory = Path(config.out)
    write_adapter(run_directory, config.total_steps)
    provenance = {"run_id": uuid.uuid4().hex, "script": asdict(script)}
    (run_directory / "config.yaml").write_text(format_run_config(config, provenance))
    metrics = {"step": config.total_steps, "seconds": 60, "eval/success_rate": 0.5}
    (run_directory / "metrics.jsonl").write_text(json.dumps(metrics) + "\n")
    episode = {"world": config.env, "tasks": tasks, "started_at": 0, "steps": 1, "success": True, "return": 1}
    (run_directory / "episodes.jsonl").write_text(json.dumps(episode) + "\n")
    return config


def update_settings(run_directory, **changes):
    (run_directory / "config.yaml").write_text(yaml.safe_dump(read_raw_settings(run_directory) | changes))


def make_score(run_directory, episode_count, success_rate, **changes):
    settings = read_raw_settings(run_directory)
    return {
        **{name: settings[name] for name in ("env", "model", "frames", "image_size", "max_episode_steps")},
        "policy": "trained",
        "seed": 0,
        "step": read_adapter_step(run_directory),
        "episodes": episode_count,
        "success_rate": success_rate,
        "mean_return": success_rate,
        "invalid_rate": 0,
        **changes,
    }


def read_rows(markdown):
    """Return the cells of each row of a printed table, without the header."""
    lines = [line for line in markdown.splitlines() if line.startswith("| ")]
    return [line[2:-2].split(" | ") for line in lines[1:]]


class FakeScripts:
    """Replaces training and evaluation. The success rate of seed N is (N + 1) / 4. No report is written."""

    def __init__(self, monkeypatch):
        self.commands = []
        self.configs = []
        self.failing_directory = None
        self.tasks = None
        monkeypatch.setattr(Job, "run_script", lambda job, path, flags, *_: self._run_script(job, path, flags))
        monkeypatch.setattr("vldac_lib.reporting.table_output.write_report", lambda directories, path: None)

    def get_script_names(self):
        return [command[0] for command in self.commands]

    def _run_script(self, job, script_path, flags):
        self.commands.append([script_path.name, *flags])
        if job.run_directory == self.failing_directory:
            raise RunError("simulated failure.")
        if script_path.name != "eval.py":
            self.configs.append(write_run(script_path, flags, self.tasks))
            return ""
        if "--episodes" not in flags:
            return json.dumps({"metrics": {"route_planning": HARNESS_METRIC, "size": HARNESS_METRIC}})
        episode_count = int(flags[flags.index("--episodes") + 1])
        success_rate = (read_raw_settings(job.run_directory)["seed"] + 1) / 4
        return json.dumps(make_score(job.run_directory, episode_count, success_rate, tasks=self.tasks))

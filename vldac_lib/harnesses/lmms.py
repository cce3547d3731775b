"""lmms-eval, which scores question-answering benchmarks through its OpenAI client."""

import json
from pathlib import Path
from typing import Any

from vldac_lib.errors import RunError
from vldac_lib.harnesses.base import REQUEST_TIMEOUT_SECONDS, find_harness_python, run_check_command, split_harness_args
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.harnesses.processes import start_process

CHECK_SCRIPT = Path(__file__).with_name("lmms_check.py")
PAIRING_SCRIPT = Path(__file__).with_name("lmms_paired.py")
MAX_VIDEO_FRAMES = 32

VISUALWEBBENCH_TASKS = [
    "visualwebbench_web_caption",
    "visualwebbench_heading_ocr",
    "visualwebbench_element_ocr",
    "visualwebbench_webqa",
    "visualwebbench_element_ground",
    "visualwebbench_action_prediction",
    "visualwebbench_action_ground",
]
GENERAL_TASKS = ["gqa", "mme", "mmbench_en_dev"]
TASK_SUITES = {
    "visualwebbench": VISUALWEBBENCH_TASKS,
    "general": GENERAL_TASKS,
    "paper": ["vsibench", "erqa", *VISUALWEBBENCH_TASKS, *GENERAL_TASKS],
}


class LmmsEvalHarness:
    name = "lmms-eval"
    working_directory = None

    def __init__(self, config: HarnessConfig) -> None:
        self.python = find_harness_python(config, "lmms_eval")
        self.extra_arguments = split_harness_args(config)
        self.selection = config.lmms_eval
        self.tasks: list[str] = []
        for name in map(str.strip, config.lmms_eval.split(",")):
            self.tasks += TASK_SUITES.get(name, [name])

    def check_tasks(self) -> None:
        task_names = ",".join(self.tasks)
        command = [self.python, "-P", str(CHECK_SCRIPT), "--tasks", task_names, *self.extra_arguments]
        run_check_command(command, f"--lmms-eval {self.selection}")

    def build_commands(self, base_url: str, output_directory: Path) -> list[list[str]]:
        model_args = (
            f"model=served,base_url={base_url},api_key=none,"
            f"timeout={REQUEST_TIMEOUT_SECONDS},max_frames_num={MAX_VIDEO_FRAMES}"
        )
        command = [self.python, "-m", "lmms_eval", "--model", "openai", "--model_args", model_args]
        command += ["--tasks", ",".join(self.tasks), "--output_path", str(output_directory), "--log_samples"]
        return [command + self.extra_arguments]

    def compute_metrics(self, output_directory: Path) -> dict[str, dict[str, Any]]:
        # -P keeps this directory off sys.path, where its config.py could shadow an import of the harness.
        command = [self.python, "-P", str(PAIRING_SCRIPT), str(output_directory), *self.extra_arguments]
        with start_process(command, output_directory / "paired.log") as process:
            if process.wait() != 0:
                raise RunError(f"lmms-eval's results could not be paired. The logs are in {output_directory}.")
        return json.loads((output_directory / "paired.json").read_text())

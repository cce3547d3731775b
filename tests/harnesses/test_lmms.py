"""The real lmms-eval, in the virtual environment that `make test-all` builds."""

import json
import subprocess

import pytest
import transformers
from helpers import ROOT, SMOLVLM, start_script, wait_for_success

from vldac_lib.errors import UsageError
from vldac_lib.harnesses.base import VARIANTS
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.harnesses.lmms import TASK_SUITES
from vldac_lib.harnesses.runner import check_harness

pytestmark = pytest.mark.slow

LMMS_PYTHON = ROOT / ".venv-lmms" / "bin" / "python"
PRINT_UNKNOWN_TASKS_CODE = """
import sys
from lmms_eval.tasks import TaskManager
print(sorted(set(sys.argv[1:]) - set(TaskManager().all_tasks)))
"""
TASK_YAML = """
task: colors
dataset_path: json
dataset_kwargs: {{data_files: {{test: {task_directory}/questions.jsonl}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.make_images
doc_to_text: "What colour is this? Answer with one word."
doc_to_target: color
generation_kwargs: {{max_new_tokens: 4, temperature: 0}}
process_results: !function utils.score_replies
metric_list: [{{metric: accuracy, aggregation: mean, higher_is_better: true}}]
"""
TASK_UTILS = """
from PIL import Image

def make_images(doc):
    return [Image.new("RGB", (64, 64), doc["color"])]

def score_replies(doc, replies):
    return {"accuracy": float(doc["color"] in replies[0].lower())}
"""


def write_color_task(task_directory):
    task_directory.mkdir()
    (task_directory / "colors.yaml").write_text(TASK_YAML.format(task_directory=task_directory))
    (task_directory / "utils.py").write_text(TASK_UTILS)
    questions = [json.dumps({"color": color}) for color in ("red", "green", "blue")]
    (task_directory / "questions.jsonl").write_text("\n".join(questions))


def save_single_tile_model(model_directory):
    """Save the pretrained model with a processor that makes one tile per image instead of seventeen."""
    transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).save_pretrained(model_directory)
    transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM).save_pretrained(model_directory)


def test_lmms_eval_has_every_task_name():
    command = [LMMS_PYTHON, "-P", "-c", PRINT_UNKNOWN_TASKS_CODE, *TASK_SUITES["paper"], "no_such_task"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("['no_such_task']\n")


def test_the_documented_installation_lacks_only_a_hub_login(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    harness_config = HarnessConfig(lmms_eval="paper", harness_python=str(LMMS_PYTHON))
    with pytest.raises(UsageError, match="vsibench needs a Hub login"):
        check_harness(harness_config)
    monkeypatch.setenv("HF_TOKEN", "unused")
    check_harness(harness_config)


def test_lmms_eval_scores_the_pretrained_model_before_and_after_training(tmp_path, monkeypatch):
    model_directory = tmp_path / "SmolVLM-256M"
    run_directory = tmp_path / "run"
    task_directory = tmp_path / "tasks"
    save_single_tile_model(model_directory)
    write_color_task(task_directory)
    train_flags = ["--env", "numberline", "--config", "smoke", "--model", model_directory, "--out", run_directory]
    wait_for_success(start_script("vldac.py", *train_flags))

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    eval_flags = [run_directory, "--json", "--lmms-eval", "colors", "--harness-python", LMMS_PYTHON]
    eval_flags.append(f"--harness-args=--include_path {task_directory}")
    result = json.loads(wait_for_success(start_script("eval.py", *eval_flags)))
    blind_result = json.loads(wait_for_success(start_script("eval.py", *eval_flags, "--blind")))

    assert result["sent"] == {variant: {"requests": 3, "images": 3} for variant in VARIANTS}
    accuracy = result["metrics"]["colors/accuracy"]
    assert accuracy["base"] == 1
    assert accuracy["pairs"] == 3
    lower_bound, upper_bound = accuracy["ci95"]
    assert lower_bound <= accuracy["tuned"] - 1 <= upper_bound
    assert blind_result["metrics"]["colors/accuracy"]["base"] < 0.5
    assert not list(run_directory.glob("benchmarks/*/merged"))

    wait_for_success(start_script("report.py", run_directory))
    assert "after 48 steps: lmms-eval, colors, black images" in (run_directory / "report.html").read_text()

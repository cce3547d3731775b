"""Checking a harness before training, against stubs of its packages. test_lmms.py checks the real lmms-eval."""

import json

import pytest

from vldac_lib.errors import UsageError
from vldac_lib.harnesses.balrog import GAME_MODULES
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.harnesses.runner import check_harness

TASK_CONFIGS = {
    "erqa": {},
    "vsibench": {"dataset_kwargs": {"token": True, "video": True}},
    "web_caption": {"import": "stub_rouge"},
    "web": {"task": ["erqa", {"task": "web_caption"}]},
}
LMMS_STUBS = {
    "lmms_eval.tasks": f"""
class TaskManager:
    task_index = {{name: {{"yaml_path": name}} for name in {list(TASK_CONFIGS)}}}
    def __init__(self, include_path): pass
    def match_tasks(self, names): return []
""",
    "lmms_eval.utils": f"""
import json
def load_yaml_config(path, mode):
    config = json.loads({json.dumps(TASK_CONFIGS)!r})[path]
    __import__(config.get("import", "json"))
    return config
""",
    "huggingface_hub": "class constants: HF_HUB_OFFLINE = False\ndef get_token(): return None",
    "qwen_vl_utils.vision_process": "def get_video_reader_backend(): return 'decord'",
    "decord": "raise ImportError",
    "torchvision.io": "",
}


def write_modules(directory, sources):
    for module_name, source in sources.items():
        package_directory = directory
        for name in module_name.split("."):
            package_directory /= name
            package_directory.mkdir(exist_ok=True)
            (package_directory / "__init__.py").touch()
        (package_directory / "__init__.py").write_text(source)


@pytest.fixture
def stub_directory(tmp_path, monkeypatch):
    write_modules(tmp_path, LMMS_STUBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("erqa,typo", "has no task 'typo'"),
        ("web", "the module stub_rouge is missing"),
        ("vsibench", "vsibench needs a video decoder .* vsibench needs a Hub login"),
    ],
)
def test_an_lmms_task_that_cannot_run_is_reported(tasks, message, stub_directory):
    with pytest.raises(UsageError, match=message):
        check_harness(HarnessConfig(lmms_eval=tasks))


def test_only_the_requirements_of_the_named_tasks_are_checked(stub_directory):
    check_harness(HarnessConfig(lmms_eval="erqa"))


def test_a_complete_lmms_installation_passes(stub_directory):
    hub_source = LMMS_STUBS["huggingface_hub"].replace("None", "'token'")
    write_modules(stub_directory, {"stub_rouge": "", "decord": "VideoReader = 1", "huggingface_hub": hub_source})
    check_harness(HarnessConfig(lmms_eval="web,vsibench"))


def test_balrog_must_import_each_selected_game(tmp_path):
    write_modules(tmp_path, dict.fromkeys(["hydra", "balrog.agents", GAME_MODULES["crafter"]], ""))
    (tmp_path / "balrog" / "evaluator.py").touch()
    check_harness(HarnessConfig(balrog=str(tmp_path), harness_args="envs.names=crafter"))
    with pytest.raises(UsageError, match=r"No module named 'balrog\.environments\.babyai_text'"):
        check_harness(HarnessConfig(balrog=str(tmp_path)))
    with pytest.raises(UsageError, match="has 'chess'"):
        check_harness(HarnessConfig(balrog=str(tmp_path), harness_args="envs.names=crafter-chess"))

"""A run records its task data by path and content, and resuming and evaluation use that record."""

import json
import os
import shutil
from dataclasses import replace

import pytest

import eval as eval_script
from vldac_lib import env_factories, envs, task_data
from vldac_lib.config import Config
from vldac_lib.errors import UsageError
from vldac_lib.provenance import make_provenance
from vldac_lib.resolve import resolve_config
from vldac_lib.run_directory import format_run_config, save_score
from vldac_lib.scripts import ScriptRecord
from vldac_lib.startup import _check_run
from vldac_lib.task_data import check_task_data, get_task_data_digests

SCRIPT = ScriptRecord("vldac", "vldac", "0" * 32, False, None, [])
DATA_FILES = {
    "alfworld": ["json_2.1.1/train/task/trial/game.tw-pddl"],
    "webshop": ["items_shuffle.json", "items_ins_v2.json"],
    "svg": ["a.svg", "nested/b.png"],
    "navigation": [""],  # the data path itself
}
all_envs = pytest.mark.parametrize("env_name", DATA_FILES)


@pytest.fixture(autouse=True)
def use_temporary_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_data(env_name, data_path, content="first"):
    for name in DATA_FILES[env_name]:
        (data_path / name).parent.mkdir(parents=True, exist_ok=True)
        (data_path / name).write_text(content)
    return data_path


def make_config(env_name, **settings):
    return resolve_config(Config.without_presets(env=env_name, **settings))


def write_run(run_directory, config):
    run_directory.mkdir(exist_ok=True)
    provenance = make_provenance(config, SCRIPT, "model", step=0)
    (run_directory / "config.yaml").write_text(format_run_config(config, provenance))
    return str(run_directory)


def check_resumption(run_directory, **flags):
    config = resolve_config(Config(resume=run_directory, **flags))
    _check_run(config, SCRIPT, world_size=1)
    return config


def get_eval_config(run_directory, **flags):
    return eval_script.make_agent_spec(eval_script.EvalConfig(run_directory, policy="random", **flags)).config


def test_only_the_settings_in_use_are_filled_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SVG_DATA", "images")
    monkeypatch.setenv("NAVIGATION_DATA", "tasks.json")
    config = make_config("svg,webshop,alfworld-generated")
    assert [getattr(config, name) for name in envs.DATA_SETTINGS] == [None, "", str(tmp_path / "images"), None]
    assert make_config("svg", svg_data="").svg_data == ""


def test_alfworld_uses_its_download_directory_only_if_that_has_games(tmp_path):
    assert make_config("alfworld").alfworld_data == ""
    default_root = write_data("alfworld", tmp_path / ".cache/alfworld")
    assert make_config("alfworld").alfworld_data == str(default_root)
    assert make_config("alfworld", alfworld_data="").alfworld_data == ""


@all_envs
def test_a_run_keeps_its_data_without_the_variable(env_name, tmp_path, monkeypatch):
    setting = f"{env_name}_data"
    data_path = str(write_data(env_name, tmp_path / "data"))
    monkeypatch.setenv(setting.upper(), data_path)
    run_directory = write_run(tmp_path / "run", make_config(env_name))
    monkeypatch.delenv(setting.upper())
    assert getattr(check_resumption(run_directory), setting) == data_path
    assert getattr(get_eval_config(run_directory), setting) == data_path


@all_envs
def test_a_run_on_generated_tasks_ignores_a_later_variable(env_name, tmp_path, monkeypatch):
    setting = f"{env_name}_data"
    run_directory = write_run(tmp_path / "run", make_config(env_name))
    data_path = str(write_data(env_name, tmp_path / "data"))
    monkeypatch.setenv(setting.upper(), data_path)
    assert getattr(check_resumption(run_directory), setting) == ""
    assert getattr(get_eval_config(run_directory), setting) == ""
    with pytest.raises(UsageError, match=f"generated tasks. Use --{env_name}-data ''"):
        check_resumption(run_directory, **{setting: data_path})


@all_envs
def test_moved_data_is_accepted_and_missing_or_changed_data_is_refused(env_name, tmp_path):
    setting = f"{env_name}_data"
    data_path = write_data(env_name, tmp_path / "data")
    run_directory = write_run(tmp_path / "run", make_config(env_name, **{setting: str(data_path)}))
    moved_path = shutil.move(data_path, str(tmp_path / "moved"))
    moved_config = check_resumption(run_directory, **{setting: moved_path})
    expected_change = {"step": 8, "setting": setting, "from": str(data_path), "to": moved_path}
    assert make_provenance(moved_config, SCRIPT, "model", step=8)["changes"] == [expected_change]

    for message in ("is missing or unreadable", "instead of the recorded"):
        with pytest.raises(UsageError, match=f"{message}.*with --{env_name}-data"):
            check_resumption(run_directory)
        with pytest.raises(UsageError, match=message):
            eval_script.evaluate(eval_script.EvalConfig(run_directory, policy="random"))
        write_data(env_name, data_path, "other")
    with pytest.raises(UsageError, match="digest is generated"):
        check_resumption(run_directory, **{setting: ""})


def test_a_run_without_a_record_uses_the_variable(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("env: svg\n")
    monkeypatch.setenv("SVG_DATA", str(write_data("svg", tmp_path / "data")))
    config = resolve_config(Config(resume=str(tmp_path)))
    check_task_data(tmp_path, config)
    assert config.svg_data == str(tmp_path / "data")
    changed_settings = [change["setting"] for change in make_provenance(config, SCRIPT, "model", 0)["changes"]]
    assert "svg_data" not in changed_settings


def test_files_are_read_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(task_data, "MIN_CACHED_AGE_SECONDS", -1)
    config = make_config("svg", svg_data=str(write_data("svg", tmp_path / "data")))
    expected = get_task_data_digests(config)
    (tmp_path / "data/notes.txt").write_text("no task")
    with monkeypatch.context() as patch:
        patch.delattr(task_data, "_compute_digest")
        assert get_task_data_digests(config) == expected

    image_path = tmp_path / "data/a.svg"
    image_path.write_text("other")
    os.utime(image_path, (1, 1))
    assert get_task_data_digests(config) != expected


def test_a_renamed_image_changes_the_digest_because_names_decide_the_split(tmp_path):
    config = make_config("svg", svg_data=str(write_data("svg", tmp_path / "data")))
    original_digests = get_task_data_digests(config)
    (tmp_path / "data/a.svg").rename(tmp_path / "data/c.svg")
    assert get_task_data_digests(config) != original_digests


def test_workers_use_the_setting_and_not_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(tmp_path / "from-variable"))
    config = replace(make_config("webshop", num_envs=1), webshop_data=str(tmp_path / "from-setting"))
    with pytest.raises(UsageError, match="from-setting, which has no items_shuffle"):
        env_factories.make_env_pool(config)


def test_an_explicit_flag_evaluates_on_other_data(tmp_path):
    data_path = write_data("webshop", tmp_path / "data")
    run_directory = write_run(tmp_path / "run", make_config("webshop", webshop_data=str(data_path)))
    options = eval_script.EvalConfig(run_directory, policy="expert", episodes=1, webshop_data="")
    result = eval_script.evaluate(options)
    assert result["task_data"] == {"webshop_data": "generated"}
    assert "600 products" in result["tasks"]


def test_scores_on_different_data_do_not_replace_each_other(tmp_path):
    for digest in ("a", "b", "a"):
        save_score(tmp_path, {"policy": "trained", "task_data": {"svg_data": digest}})
    scores = [json.loads(path.read_text()) for path in tmp_path.glob("scores/*.json")]
    assert sorted(score["task_data"]["svg_data"] for score in scores) == ["a", "b"]

"""Dwell's presets, flags and usage errors."""

from dataclasses import replace

import pytest
from helpers import ROOT, start_python, wait_for_success

from vldac_lib.cli import parse_config
from vldac_lib.commands import dwell
from vldac_lib.errors import UsageError


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "toy_envs:Noise-v0", "model": "none"}, "takes free text. The paper does not say"),
        ({"env": "frozenlake,numberline", "model": "none"}, "needs one fixed list of actions"),
        ({"teacher": "/no/such", "model": "none"}, "--teacher /no/such cannot be loaded"),
        ({"teacher_size": 20}, "must be a multiple of 8"),
        ({"prefill_steps": 120}, "leaves none of --total-steps"),
        ({"lookahead": 0.5}, "must be 1 or more"),
    ],
)
def test_an_invalid_setting_is_reported_and_leaves_no_run_directory(config, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        dwell.train(replace(config, **changes, out=str(tmp_path / "run")))
    assert not (tmp_path / "run").exists()


def test_several_ranks_are_refused(config, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="start it without torchrun"):
        config.validate()


def test_the_paper_preset_uses_the_whole_model_without_tiles():
    config = parse_config(dwell.Config, ["--config", "paper"])
    assert config.model == "Qwen/Qwen2.5-VL-3B-Instruct"
    assert config.grid**2 == 36
    assert config.layers == ()
    assert not config.tiles


def test_the_cpu_preset_uses_tiles_only_for_boards():
    config = parse_config(dwell.Config, ["--config", "cpu", "--env", "Sokoban"])
    assert config.grid == 6
    assert config.tiles
    assert config.teacher == "facebook/dinov2-small"
    assert not parse_config(dwell.Config, ["--config", "cpu", "--env", "miniworld"]).tiles


def test_a_flag_of_the_text_policy_is_refused():
    with pytest.raises(SystemExit):
        parse_config(dwell.Config, ["--kl-coef", "0.1"])


def test_help_imports_no_slow_package():
    process = start_python("-X", "importtime", ROOT / "dwell.py", "--config", "cpu", "--help")
    help_text, import_log = process.communicate(timeout=120)
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "--prefill-steps" in help_text
    assert imported_modules.isdisjoint({"torch", "transformers", "matplotlib", "scipy.stats"})


def test_the_agent_loader_does_not_import_torch():
    wait_for_success(start_python("-c", "import sys, vldac_lib.dwell.agent_loader; assert 'torch' not in sys.modules"))

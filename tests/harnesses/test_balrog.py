"""Pairing BALROG's episode files."""

import json

import pytest

from vldac_lib.errors import RunError
from vldac_lib.harnesses.balrog import BalrogHarness
from vldac_lib.harnesses.base import VARIANTS


def write_episode(seed_directory, game, task, progression):
    trajectory_path = seed_directory / "date" / game / task / "task_run_00.csv"
    trajectory_path.parent.mkdir(parents=True)
    trajectory_path.touch()
    trajectory_path.with_suffix(".json").write_text(json.dumps({"progression": progression}))


@pytest.fixture
def output_directory(tmp_path):
    """In three rounds, Crafter gains 10, 20 and 30 points, and BabyAI's two tasks gain nothing."""
    for seed in (1, 2, 3):
        write_episode(tmp_path / "base" / str(seed), "crafter", "default", 0.1 * seed)
        write_episode(tmp_path / "tuned" / str(seed), "crafter", "default", 0.2 * seed)
        for variant in VARIANTS:
            write_episode(tmp_path / variant / str(seed), "babyai", "Mixed/0", 0)
            write_episode(tmp_path / variant / str(seed), "babyai", "Mixed/1", 1)
    return tmp_path


def test_scores_are_paired_by_seed_and_averaged_over_games(output_directory):
    metrics = BalrogHarness.compute_metrics(output_directory)
    half_width = 24.84  # 4.303 * 10 / sqrt(3)
    assert metrics["crafter"]["ci95"] == pytest.approx([20 - half_width, 20 + half_width], abs=0.01)
    assert metrics["overall"]["base"] == pytest.approx(35)
    assert metrics["overall"]["tuned"] == pytest.approx(45)
    assert metrics["overall"]["pairs"] == 3


def test_an_unfinished_episode_is_an_error(output_directory):
    (output_directory / "tuned/3/date/babyai/Mixed/1/task_run_00.json").unlink()
    with pytest.raises(RunError, match="did not finish"):
        BalrogHarness.compute_metrics(output_directory)

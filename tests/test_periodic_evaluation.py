"""Evaluation during training, the adapters that it keeps, the schedule, and unbiased training outcomes."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import WHITENED, make_tiny_config, read_jsonl, resume_run
from scripted_agents import make_scripted_collector

import vldac
from vldac_lib import checkpoint, make_env_pool
from vldac_lib.commands import dwell, imitate, vagen
from vldac_lib.errors import UsageError
from vldac_lib.objectives import compute_clip_fraction
from vldac_lib.periodic_evaluation import EvaluationSchedule
from vldac_lib.rollout_metrics import OutcomeTracker
from vldac_lib.run_directory import read_adapter_step

GRID = {"env": "frozenlake", "max_episode_steps": 4}
DWELL = {"teacher": "", "grid": 2, "prefill_steps": 16, "fit_updates": 1, "fit_steps": 2, "world_batch": 4}


def read_evaluations(run_directory):
    return [line for line in read_jsonl(run_directory / "metrics.jsonl") if "eval/success_rate" in line]


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (vldac, {"frames": 2, "reply": "thoughts", **GRID, **WHITENED}),
        (vagen, {"format": "free-think", "reply": "thoughts", "context": "dialogue", **GRID}),
        (imitate, GRID),
        (dwell, {"starts": 4, "gate_states": 4, "directions": 4, **GRID, **DWELL}),
    ],
    ids=["vldac", "vagen", "imitate", "dwell"],
)
def test_evaluation_does_not_change_training_and_equals_that_of_the_tuning_set(script, settings, smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, script.Config, total_steps=48, eval_episodes=6, **settings)
    plain_run = script.train(replace(config, out=str(tmp_path / "plain")))
    evaluated_run = script.train(replace(config, out=str(tmp_path / "evaluated"), eval_every=16))
    plain_state, evaluated_state = map(checkpoint.load_checkpoint, (plain_run, evaluated_run))
    for component, key in (("policy", "adapters"), ("policy", "value"), ("learner", "state")):
        torch.testing.assert_close(evaluated_state[component][key], plain_state[component][key], rtol=0, atol=0)
    assert not read_evaluations(plain_run)

    evaluations = read_evaluations(evaluated_run)
    best = max(reversed(evaluations), key=lambda line: (line["eval/success_rate"], line["eval/episode_return"]))
    assert len(evaluations) >= 2
    for name, line in (("last", evaluations[-1]), ("best", best)):
        result = vldac.evaluate(evaluated_run, checkpoint=name, seed=1, episodes=6)
        assert (result["step"], result["success_rate"]) == (line["step"], line["eval/success_rate"])
        assert result["mean_return"] == pytest.approx(line["eval/episode_return"])


def test_periodic_adapters_are_kept_and_each_steps_score_is_saved(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, out=str(tmp_path / "run"), total_steps=80, save_every=24)
    run_directory = vldac.train(config)
    shorter_run = vldac.train(replace(config, out=str(tmp_path / "shorter"), total_steps=48))
    expected = checkpoint.load_adapter(shorter_run)
    torch.testing.assert_close(checkpoint.load_adapter(run_directory, "48"), expected, rtol=0, atol=0)
    assert read_adapter_step(run_directory) == 80
    for name in ("40", "best"):
        with pytest.raises(UsageError, match="has only 32, 48, 80, last"):
            vldac.evaluate(run_directory, checkpoint=name)
    for name in ("48", "last"):
        vldac.evaluate(run_directory, checkpoint=name, episodes=1)
    assert len(list(run_directory.glob("scores/*.json"))) == 2


@pytest.mark.parametrize("duration", [0.5, 3, 8, 20])
def test_automatic_evaluation_takes_under_a_tenth_of_the_time_and_includes_the_last_update(duration):
    schedule = EvaluationSchedule()
    evaluated_steps = []
    for step in range(1, 101):  # each step takes a second
        if schedule.is_due_by_time(step, 100, step, duration, is_last_update=step == 100):
            schedule = EvaluationSchedule(step, duration, schedule.total_seconds + duration)
            evaluated_steps.append(step)
    assert len(evaluated_steps) == math.floor(9 / duration)
    assert evaluated_steps[-1:] == ([100] if duration <= 9 else [])


def test_the_default_schedule_spans_the_budget(smolvlm, tmp_path):
    settings = {"lr_decay_updates": None, "lr": 1e-3, "lr_final_ratio": 0}
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), **settings))
    resume_run(tmp_path, "--total-steps", 96)
    fractions = [0, 1 / 4, 2 / 4, 3 / 4, 4 / 6, 5 / 6]
    expected = [1e-3 * (1 + math.cos(math.pi * fraction)) / 2 for fraction in fractions]
    assert [line["lr"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == pytest.approx(expected)


def test_a_budget_within_the_warmup_still_trains_the_policy(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), warmup_updates=2, total_steps=1))
    assert read_adapter_step(tmp_path) == 48
    assert all(weight.any() for weight in checkpoint.load_adapter(tmp_path).values())


def test_an_episode_counts_once_its_cohort_has_ended():
    def summarize(started_at, success):
        return {"world": "a", "seed": 0, "started_at": started_at, "success": success, "return": 0.0, "steps": 1}

    tracker = OutcomeTracker(["a"], {})
    tracker.update([summarize(0, True), summarize(4, True)], [("a", 0), ("a", 8)])
    assert tracker.get_metrics()["success_rate"] is None

    tracker = OutcomeTracker(["a"], tracker.state_dict())
    tracker.update([summarize(0, False), summarize(12, True)], [("a", 8)])
    assert tracker.get_metrics()["success_rate"] == pytest.approx(2 / 3)


def test_the_clip_fraction_by_hand():
    ratios = torch.tensor([0.7, 0.85, 1.0, 1.15, 1.3])
    assert compute_clip_fraction(ratios.log(), torch.zeros(5), 0.2).tolist() == [1, 0, 0, 0, 1]
    assert compute_clip_fraction(ratios.log(), torch.zeros(5), 0.2, min_ratio=0.9).tolist() == [1, 1, 0, 0, 1]


def test_an_episode_keeps_only_the_frames_that_its_prompt_needs():
    config = make_tiny_config(env="toy_envs:Noise-v0", num_envs=5, frames=2)
    with make_env_pool(config) as env_pool:
        collector = make_scripted_collector(config, env_pool, "left")
        collector.collect_steps(250)
    episodes = list(collector.active_episodes.values())
    assert [len(episode.frames) for episode in episodes] == [201] * 4 + [0]
    for episode in episodes:
        assert len(episode.prompt.images) == 2
        for transition in episode.transitions[:-1]:
            assert transition.observation.image is None and transition.next_observation.image is None
            assert not transition.prompt.images

"""The curves, groups and score rows of run directories that are written without training."""

import base64
import json
import os
import re
import shutil
from dataclasses import asdict
from xml.etree import ElementTree

import pytest
import yaml
from helpers import TESTS

from vldac_lib.reporting.charts import Panel, plot_curves
from vldac_lib.reporting.curves import compute_curve, get_cohort_step
from vldac_lib.reporting.grouping import group_runs
from vldac_lib.reporting.html_report import render_report
from vldac_lib.reporting.records import read_run
from vldac_lib.reporting.seed_scores import format_score_rows
from vldac_lib.scripts import ScriptRecord

FORMAT1_RUNS = TESTS / "fixtures" / "format1" / "run_directories"
SCRIPT = ScriptRecord("vldac", "vldac", "0" * 32, False, None, ["total_steps"])
FORK = ScriptRecord("fork", "vldac", "1" * 32, True, None, ["total_steps"])
SETTINGS = {"env": "numberline", "model": "/m", "num_envs": 4, "max_episode_steps": 10, "lr_decay_updates": 100}


@pytest.fixture
def make_run(tmp_path):
    """Return a function that writes a run directory and reads it. Each run has a new seed by default."""

    def write_and_read_run(metrics=(), episodes=(), scores=(), provenance=None, script=SCRIPT, **settings):
        run_index = len(list(tmp_path.iterdir()))
        directory = tmp_path / f"run{run_index}"
        (directory / "scores").mkdir(parents=True)
        provenance = {"script": asdict(script), **(provenance or {})}
        saved_settings = {**SETTINGS, "seed": run_index, **settings, "provenance": provenance}
        (directory / "config.yaml").write_text(yaml.safe_dump(saved_settings))
        for name, lines in (("metrics.jsonl", metrics), ("episodes.jsonl", episodes)):
            (directory / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        for index, score in enumerate(scores):
            (directory / "scores" / f"{index}.json").write_text(json.dumps(score))
        return read_run(directory)

    return write_and_read_run


def make_metrics(*steps, **values):
    return [{"step": step, "seconds": step / 10, **values} for step in steps]


def make_episode(started_at, success, steps=1, env_name="numberline"):
    return {"started_at": started_at, "world": env_name, "success": success, "return": 2 * success, "steps": steps}


def make_score(**fields):
    protocol = {"env": "numberline", "policy": "trained", "model": "/m", "step": 128, "seed": 0, "episodes": 10}
    protocol |= {"max_episode_steps": 10, "frames": 1, "image_size": 64}
    return {**protocol, "success_rate": 0.5, "mean_return": 1, "invalid_rate": 0, **fields}


def make_change(setting, old_value, new_value, step=64):
    return {"step": step, "setting": setting, "from": old_value, "to": new_value}


def get_score_cells(*runs):
    """Return the step, policy, seed count and success of each row."""
    return [(row[1], row[3], row[4], row[6]) for row in format_score_rows(group_runs(runs))]


def get_group_sizes(*runs):
    groups = group_runs(runs)
    return {label.removeprefix("vldac on numberline").strip(): len(members) for label, members in groups.items()}


def get_chart_texts(page):
    """Return the text elements of each chart, by its id."""
    texts = {}
    for chart_id, data in re.findall(r'id="([\w-]+)" class="chart" src="[^,]+,([^"]+)"', page):
        root = ElementTree.fromstring(base64.b64decode(data))
        texts[chart_id] = [element.text for element in root.iterfind(".//{*}text")]
    return texts


# Training curves


def test_only_episodes_that_started_below_the_cohort_step_count(make_run):
    episodes = [make_episode(0, index == 0) for index in range(4)] + [make_episode(4, True), make_episode(8, True)]
    run = make_run(make_metrics(48, cohort_step=4), episodes)
    assert compute_curve(run, "success").values.tolist() == [0.25]
    assert compute_curve(run, "return").values.tolist() == [0.5]
    (line,) = plot_curves(group_runs([run]), [Panel("success")]).axes[0].lines
    assert (line.get_marker(), line.get_xydata().tolist()) == ("o", [[0, 0.25]])


def test_a_long_curve_ends_before_the_successes_of_incomplete_cohorts(make_run):
    episodes = [make_episode(4 * index, index % 2 == 0 or index >= 400) for index in range(500)]
    curve = compute_curve(make_run(make_metrics(2000, cohort_step=1600), episodes), "success")
    assert (curve.steps[-1], curve.minutes[-1]) == pytest.approx((1596, 2.66))
    assert abs(curve.values - 0.5).max() < 0.025


def test_the_environments_of_a_mixture_have_equal_weights(make_run):
    episodes = [make_episode(step, True) for step in range(9)] + [make_episode(0, False, env_name="sokoban")]
    run = make_run(make_metrics(48, cohort_step=48), episodes, env="numberline,sokoban")
    assert compute_curve(run, "success").values.tolist() == [0.5]


@pytest.mark.parametrize("cohort", [{}, {"cohort_step": 0}])
def test_early_successes_beside_unfinished_episodes_give_an_explanation_and_no_curve(make_run, cohort):
    episodes = [make_episode(0, True, steps=3)] * 4
    run = make_run(make_metrics(1024, 2048, **cohort), episodes, num_envs=32, max_episode_steps=150)
    page = render_report([run])
    assert get_chart_texts(page) == {}
    assert "By step 2,048, some of the first episodes may still be running." in page
    (text,) = plot_curves(group_runs([run]), [Panel("success")]).axes[0].texts
    assert text.get_text().startswith("By step 2,048")


@pytest.mark.parametrize(
    ("settings", "finished_steps", "expected"),
    [
        ({}, 100, 352),  # 400 - 9 * 4, rounded down to an update
        ({}, 400, 400),
        ({"context": "summary"}, 100, 320),
        ({"max_episode_steps": None, "env": "FrozenLake-v1"}, 100, 0),  # Gymnasium's limit is 100
        ({"max_episode_steps": None, "env": "Acrobot-v1", "num_envs": 1}, 100, 96),  # 300 steps are unfinished
        ({"max_episode_steps": None, "env": "unknown:Env-v0"}, 380, 320),
    ],
)
def test_a_format1_cohort_step_follows_from_the_step_limit(make_run, settings, finished_steps, expected):
    run = make_run(make_metrics(*range(16, 401, 16)), [make_episode(0, True)] * finished_steps, **settings)
    assert get_cohort_step(run) == expected


# Charts


def test_the_held_out_curve_is_the_first_chart_and_marks_each_evaluation(make_run):
    runs = []
    for success_rate in (0.25, 0.75):
        metrics = make_metrics(16, 32, 48, 64, cohort_step=16, entropy=1)
        metrics[1] |= {"eval/success_rate": 0, "eval/episode_return": 0}
        metrics[3] |= {"eval/success_rate": success_rate, "eval/episode_return": 1}
        runs.append(make_run(metrics, [make_episode(0, True)]))
    (line,) = plot_curves(group_runs(runs), [Panel("eval/success_rate")]).axes[0].lines
    assert (line.get_marker(), line.get_xydata().tolist()) == ("o", [[32, 0], [64, 0.5]])

    charts = get_chart_texts(render_report(runs))
    assert list(charts) == ["held-out-chart", "outcome-chart", "diagnostic-chart"]
    assert {"held-out success", "held-out return"} <= set(charts["held-out-chart"])


def test_seeds_that_were_evaluated_at_different_steps_show_their_own_points(make_run):
    runs = [make_run(make_metrics(step, **{"eval/success_rate": step / 100})) for step in (25, 50)]
    (axes,) = plot_curves(group_runs(runs), [Panel("eval/success_rate")]).axes
    assert [points.get_offsets().tolist() for points in axes.collections] == [[[25, 0.25]], [[50, 0.5]]]


def test_diagnostics_and_up_to_twelve_custom_metrics_are_plotted_under_their_literal_names(make_run):
    diagnostics = {"clip_fraction": 0.1, "explained_variance": 0.2, "update_kl": 0.3, "grad_norm": 0.4}
    plotted_names = ["$x^$", r"\$<b>", "return", *(f"aux/{index}" for index in range(8))]
    custom_metrics = dict.fromkeys([*plotted_names, "null\0byte", "<i>omitted"], 1)
    other_metrics = {"stage": "ppo", "histogram": [1], "diverged": float("nan"), "seconds/update": 1, "restarts": 0}
    page = render_report([make_run(make_metrics(16, **other_metrics, **diagnostics, **custom_metrics), script=FORK)])

    charts = get_chart_texts(page)
    assert set(diagnostics) <= set(charts["diagnostic-chart"])
    assert {*plotted_names, "null?byte"} <= set(charts["custom-chart"])
    assert "at most 12 panels. Only in metrics.jsonl: &lt;i&gt;omitted." in page


def test_no_metric_of_a_built_in_script_counts_as_custom(monkeypatch):
    monkeypatch.setattr("vldac_lib.reporting.html_report._encode_chart", lambda _, panels, **__: len(panels))
    page = render_report([read_run(directory) for directory in FORMAT1_RUNS.iterdir()])
    assert "Diagnostics" in page
    assert "Custom metrics" not in page


# Groups


def test_a_model_is_identified_by_its_digest_and_else_by_its_path(make_run):
    first = make_run(provenance={"model_digest": "a" * 32})
    moved = make_run(provenance={"model_digest": "a" * 32, "changes": [make_change("model", "/m", "/n")]}, model="/n")
    replaced = make_run(provenance={"model_digest": "b" * 32})
    assert get_group_sizes(first, moved, make_run(model="/n")) == {"": 3}
    assert get_group_sizes(first, replaced) == {"model=/m@aaaaaaaa": 1, "model=/m@bbbbbbbb": 1}
    assert get_group_sizes(first, make_run(model="/other")) == {"model=/m": 1, "model=/other": 1}


def test_task_data_is_identified_by_its_digest(make_run):
    runs = [make_run()]
    for path, digest in (("/a", "1"), ("/b", "1"), ("/c", "2")):
        runs.append(make_run(provenance={"task_data": {"svg_data": digest * 32}}, svg_data=path))
    assert get_group_sizes(*runs) == {"svg_data=None": 1, "svg_data=/a": 2, "svg_data=/c": 1}


def test_generated_tasks_match_a_run_and_a_score_that_record_no_task_data(make_run):
    task_data = {"task_data": {"svg_data": "generated"}}
    runs = [make_run(scores=[make_score()]), make_run(scores=[make_score(**task_data)], provenance=task_data)]
    assert get_score_cells(*runs) == [("128", "trained", "2", "0.500")]


def test_a_setting_that_a_forks_run_lacks_counts_as_its_default(make_run):
    assert list(get_group_sizes(make_run(script=FORK), make_run(script=FORK, kl_coef=0.05)).values()) == [2]


def test_learning_rate_changes_separate_groups_and_are_listed(make_run):
    runs = [make_run(lr=0.1)]
    for step in (0, 64, 64, 128):
        runs.append(make_run(provenance={"changes": [make_change("lr", 0.5, 0.1, step)]}, lr=0.1))
    assert get_group_sizes(*runs) == {"": 2, "(lr 0.5 to 0.1 at step 64)": 2, "(lr 0.5 to 0.1 at step 128)": 1}
    assert "<td>128</td><td>lr</td><td>0.5</td><td>0.1</td>" in render_report(runs)


def test_the_budget_separates_groups_only_if_the_schedule_spans_it(make_run):
    def make_runs(**settings):
        extended = make_run(provenance={"changes": [make_change("total_steps", 64, 128)]}, total_steps=128, **settings)
        return make_run(total_steps=64, **settings), make_run(total_steps=128, **settings), extended

    assert get_group_sizes(*make_runs()) == {"": 3}
    assert get_group_sizes(*make_runs(lr_decay_updates=None, min_lr_decay_steps=128)) == {"": 3}
    assert list(get_group_sizes(*make_runs(lr_decay_updates=None))) == [
        "lr_decay_steps=64",
        "lr_decay_steps=128",
        "lr_decay_steps=128 (total_steps 64 to 128 at step 64)",
    ]


@pytest.mark.parametrize("backup_provenance", [{"run_id": "a"}, {}])
def test_a_backup_is_not_a_second_seed_and_its_scores_are_kept(make_run, backup_provenance):
    backup = make_run(make_metrics(64), scores=[make_score(step=64)], provenance=backup_provenance, seed=0)
    run = make_run(make_metrics(64, 128), scores=[make_score()], provenance={"run_id": "a"}, seed=0)
    ((merged_run,),) = group_runs([backup, run]).values()
    assert (merged_run.directory, merged_run.copies) == (run.directory, (backup.directory,))
    assert get_score_cells(backup, run) == [("64", "trained", "1", "0.500"), ("128", "trained", "1", "0.500")]


def test_a_copy_of_a_format1_run_is_not_a_second_seed(tmp_path):
    original = read_run(FORMAT1_RUNS / "vldac")
    copy = read_run(shutil.copytree(original.directory, tmp_path / "copy"))
    assert get_score_cells(original, copy) == [("192", "trained", "1", "0.500")]
    assert f"{original.directory} is the same run as {copy.directory}" in render_report([original, copy])


# Score rows


@pytest.mark.parametrize(
    ("fields", "expected_labels"),
    [
        ({"model": "/other"}, {"trained", "trained, model /other"}),
        ({"max_episode_steps": 5}, {"trained, step limit 10", "trained, step limit 5"}),
        ({"frames": 4}, {"trained, frames 1", "trained, frames 4"}),
        ({"image_size": 256}, {"trained, image size 64", "trained, image size 256"}),
        ({"tasks": "official games"}, {"trained", "trained, on official games"}),
        ({"task_data": {"svg_data": "a" * 32}}, {"trained", "trained, task data svg_data=aaaaaaaa"}),
        ({"other_frames": True}, {"trained", "trained, other frames"}),
        ({"seed": 1}, {"trained", "trained, set 1"}),
    ],
)
def test_scores_of_different_protocols_have_rows_whose_labels_differ(make_run, fields, expected_labels):
    rows = get_score_cells(make_run(scores=[make_score()]), make_run(scores=[make_score(**fields)]))
    assert {(label, seed_count) for _, label, seed_count, _ in rows} == {(label, "1") for label in expected_labels}


def test_a_mixtures_step_limits_are_part_of_its_protocol(make_run):
    scores = []
    for limits in ((10, 20), (5, 5)):
        env_scores = {name: {"max_episode_steps": limit} for name, limit in zip("ab", limits, strict=True)}
        scores.append(make_score(env="a,b", worlds=env_scores))
        del scores[-1]["max_episode_steps"]
    labels = [row[1] for row in get_score_cells(make_run(scores=scores, max_episode_steps=None))]
    assert labels == ["trained, step limit 10 / 20", "trained, step limit 5 / 5"]


def test_seeds_share_a_row_at_one_step_or_at_the_end_of_one_budget(make_run):
    runs = []
    for last_step, success_rate in ((1490, 0.6), (1510, 0.8)):
        scores = [make_score(step=64), make_score(step=128), make_score(step=last_step, success_rate=success_rate)]
        runs.append(make_run(make_metrics(64, 128, last_step), scores=scores, total_steps=1480))
    assert get_score_cells(*runs) == [
        ("64", "trained", "2", "0.500"),
        ("128", "trained", "2", "0.500"),
        ("1,490 to 1,510", "trained", "2", "0.700"),
    ]


def test_seeds_share_a_row_wherever_their_model_is_stored(make_run):
    provenance = {"model_digest": "a" * 32}
    runs = [make_run(scores=[make_score(model=path)], provenance=provenance, model=path) for path in ("/m", "/n")]
    assert get_score_cells(*runs) == [("128", "trained", "2", "0.500")]


def test_the_latest_of_two_files_with_one_protocol_is_the_score(make_run):
    directory = make_run(scores=[make_score(success_rate=0.9), make_score(success_rate=0.1)]).directory
    os.utime(directory / "scores" / "1.json", (0, 0))
    assert get_score_cells(read_run(directory)) == [("128", "trained", "1", "0.900")]

"""Which runs a report treats as seeds of one experiment: never two methods, and always two checkpoint formats."""

import importlib
import shutil
from dataclasses import asdict

import pytest
import yaml
from fork_examples import write_example_fork
from helpers import TESTS, make_tiny_config, start_python, wait_for_success

import vldac
from vldac_lib import scripts
from vldac_lib.cli import parse_config
from vldac_lib.reporting.charts import Panel, plot_curves
from vldac_lib.reporting.grouping import group_runs
from vldac_lib.reporting.html_report import write_report
from vldac_lib.reporting.records import read_run
from vldac_lib.reporting.seed_scores import format_score_rows
from vldac_lib.run_directory import format_run_config, read_script_record
from vldac_lib.scripts import ScriptRecord
from vldac_lib.settings import get_resumable_settings

FORMAT1_RUNS = TESTS / "fixtures" / "format1" / "run_directories"


def make_fork_record(name="gspo", digest="1a2b3c" + "0" * 26, **fields):
    return ScriptRecord(name, "vldac", digest, is_fork=True, **fields)


def write_run(run_directory, script, **settings):
    """Write a run directory that has only config.yaml."""
    run_directory.mkdir()
    saved_settings = {"env": "numberline", "seed": 0, **settings, "provenance": {"script": asdict(script)}}
    (run_directory / "config.yaml").write_text(yaml.safe_dump(saved_settings))


def get_groups(parent_directory):
    """Return the directory names of each group, by label."""
    groups = group_runs([read_run(path) for path in sorted(parent_directory.iterdir())])
    return {label: [run.directory.name for run in runs] for label, runs in groups.items()}


def test_a_fork_has_its_own_line_and_score_row_and_its_seeds_share_them(smolvlm, tmp_path):
    fork = scripts.import_script(write_example_fork("gspo", tmp_path))
    run_directories = []
    for name, script, seed in (("stock", vldac, 0), ("fork1", fork, 1), ("fork2", fork, 2)):
        config = make_tiny_config(smolvlm, script.Config, out=str(tmp_path / name), seed=seed, total_steps=32)
        run_directories.append(script.train(config))
        vldac.evaluate(run_directories[-1], episodes=4)
    digest = scripts.compute_digest(tmp_path / "gspo.py")
    stock_label = "vldac on toy_envs:Colors-v0"
    fork_label = f"gspo@{digest[:6]} on toy_envs:Colors-v0"

    groups = group_runs([read_run(run_directory) for run_directory in run_directories])
    assert [(row[0], row[4]) for row in format_score_rows(groups)] == [(stock_label, "1"), (fork_label, "2")]
    figure = plot_curves(groups, [Panel("entropy")])
    legend_labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend_labels == [f"{stock_label} (1 seed)", f"{fork_label} (2 seeds)"]
    assert len(figure.axes[0].lines) == len(figure.axes[0].collections) == 2

    marker_path = tmp_path / "executed"
    (run_directories[1] / "script.py").write_text(f"open({str(marker_path)!r}, 'w')")
    write_report(run_directories, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Trained by vldac.py." in page
    assert f"Trained by gspo.py, a fork of vldac.py with the digest {digest}." in page
    assert not marker_path.exists()


def test_forks_with_one_name_are_apart_if_their_code_or_prompt_builders_differ(tmp_path):
    write_run(tmp_path / "a", make_fork_record(digest="a" * 32))
    write_run(tmp_path / "b", make_fork_record(digest="b" * 32, prompt_builder="History 1"))
    write_run(tmp_path / "c", make_fork_record(digest="b" * 32, prompt_builder="History 2"))
    write_run(tmp_path / "d", make_fork_record(digest="b" * 32, prompt_builder="History 2"), seed=1)
    assert list(get_groups(tmp_path).values()) == [["a"], ["b"], ["c", "d"]]


def test_a_fork_is_labelled_by_its_script_whatever_its_settings_are(tmp_path):
    write_run(tmp_path / "a", make_fork_record(), method="grpo", reply="a-new-format")
    write_run(tmp_path / "b", make_fork_record(), method="loop", reply="a-new-format")
    assert get_groups(tmp_path) == {
        "gspo@1a2b3c on numberline method=grpo": ["a"],
        "gspo@1a2b3c on numberline method=loop": ["b"],
    }


def test_only_the_settings_that_a_script_declares_resumable_are_ignored(tmp_path):
    resumable_script = make_fork_record(resumable_settings=["log_interval"])
    other_script = make_fork_record(name="other")
    write_run(tmp_path / "a", resumable_script, log_interval=1)
    write_run(tmp_path / "b", resumable_script, log_interval=2, seed=1)
    write_run(tmp_path / "c", other_script, log_interval=1)
    write_run(tmp_path / "d", other_script, log_interval=2, seed=1)
    assert list(get_groups(tmp_path).values()) == [["a", "b"], ["c"], ["d"]]


def test_seeds_that_start_from_their_own_seed_of_an_earlier_run_are_one_group(tmp_path):
    script = ScriptRecord("vldac", "vldac", "0" * 32, is_fork=False)
    write_run(tmp_path / "a", script, init="runs/start/seed0")
    write_run(tmp_path / "b", script, init="runs/start/seed1", seed=1)
    write_run(tmp_path / "c", script, seed=2)
    assert get_groups(tmp_path) == {
        "vldac on numberline init=runs/start/seedN": ["a", "b"],
        "vldac on numberline init=None": ["c"],
    }


def test_markup_in_a_scripts_name_stays_text(tmp_path):
    write_run(tmp_path / "run", make_fork_record(name="<i>$x^$"))
    write_report([tmp_path / "run"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Trained by &lt;i&gt;$x^$.py" in page
    assert "<i>" not in page


def test_a_format1_run_with_a_setting_of_its_own_is_a_fork(tmp_path):
    for name in ("fork", "stock"):
        (tmp_path / name).mkdir()
        shutil.copy(FORMAT1_RUNS / "vldac" / "config.yaml", tmp_path / name)
    with (tmp_path / "fork" / "config.yaml").open("a") as file:
        file.write("aux_coef: 0.5\n")
    assert [label.partition(" on ")[0] for label in get_groups(tmp_path)] == ["fork of vldac", "vldac"]


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT1_RUNS.iterdir()))
def test_a_format1_run_and_a_new_run_with_its_settings_are_one_group(name, tmp_path):
    base_script = read_script_record(FORMAT1_RUNS / name).base
    config_class = importlib.import_module(f"vldac_lib.commands.{base_script}").Config
    config = parse_config(config_class, ["--config", str(FORMAT1_RUNS / name / "config.yaml"), "--seed", "7"])
    script = ScriptRecord(base_script, base_script, "0" * 32, False, None, get_resumable_settings(config_class))
    provenance = {"script": asdict(script), "run_id": "a", "model_digest": "0" * 32, "changes": []}
    (tmp_path / "config.yaml").write_text(format_run_config(config, provenance))

    runs = [read_run(FORMAT1_RUNS / name), read_run(tmp_path)]
    method = getattr(config, "method", "vldac")
    assert group_runs(runs) == {f"{method} on {config.env}": runs}
    assert ("kl_coef" in runs[0].settings) == (name != "dwell")


def test_reporting_imports_neither_torch_nor_a_method(tmp_path):
    code = (
        "import sys; from vldac_lib.commands import report; from vldac_lib.reporting import table_output;"
        f"report.main([{str(FORMAT1_RUNS)!r}, '--out', {str(tmp_path / 'report.html')!r}]); print(*sys.modules)"
    )
    module_names = set(wait_for_success(start_python("-c", code)).split())
    assert "matplotlib" in module_names
    assert module_names.isdisjoint({"torch", "vldac_lib.vagen", "vldac_lib.dwell"})

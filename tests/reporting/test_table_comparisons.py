"""tables.py on run directories, and its sweeps of any script."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TESTS, make_tiny_config, write_settings_file
from table_helpers import FakeScripts, make_score, read_rows, update_settings, write_adapter, write_run

from vldac_lib import scripts
from vldac_lib.commands import tables
from vldac_lib.errors import RunError, UsageError
from vldac_lib.reporting import table_output
from vldac_lib.run_directory import read_provenance, save_score

STOCK_SCRIPT = ROOT / "vldac.py"
FORK_SOURCE = """
from dataclasses import dataclass

import vldac


@dataclass
class Config(vldac.Config):
    sequence_clip: float = 0.05
"""
SWEEP_FLAGS = ("--scale", "cpu", "--seeds", "2", "--episodes", "8", "--flags=--env numberline")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_scripts(monkeypatch):
    return FakeScripts(monkeypatch)


@pytest.fixture
def fork_path(tmp_path):
    path = tmp_path / "gspo.py"
    path.write_text(FORK_SOURCE)
    return path


@pytest.fixture
def figures(monkeypatch):
    """The seed count of each line, and the first panel's name, of each figure."""
    figures = []
    plot_curves = table_output.plot_curves

    def record_figure(groups, panels):
        figures.append(({label: len(runs) for label, runs in groups.items()}, panels[0].name))
        return plot_curves(groups, panels)

    monkeypatch.setattr(table_output, "plot_curves", record_figure)
    return figures


def make_run(name, *flags, script_path=STOCK_SCRIPT):
    write_run(script_path, ["--config", "cpu", "--env", "numberline", "--total-steps", 4096, "--out", name, *flags])
    return Path(name)


def get_fork_label(path):
    return f"{path.stem}@{scripts.compute_digest(path)[:6]}"


def test_stock_and_a_fork_become_one_latex_table_and_one_figure(fake_scripts, fork_path, figures, capsys):
    for seed in (0, 1):
        make_run(f"runs/stock-{seed}", "--seed", seed, "--workers", seed + 1)
        make_run(f"runs/gspo-{seed}", "--seed", seed, script_path=fork_path)
    tables.main(["runs", "--episodes", "8", "--format", "latex"])

    latex = capsys.readouterr().out
    cells = r"numberline & 4096 & 8 & 0.375 & 0.00 to 1.00 & 0.25 0.50 & 0.38 \\"
    assert latex.splitlines()[3:7] == [
        r"Method & Environment & Steps & Episodes & Success & 95\% interval & By seed & Return \\",
        r"\hline",
        f"{get_fork_label(fork_path)} & {cells}",
        f"vldac & {cells}",
    ]
    assert Path("runs/tables/comparison.tex").read_text() == latex
    assert [path.name for path in Path("runs/tables").glob("*.png")] == ["comparison.png"]
    lines = {f"{get_fork_label(fork_path)} on numberline": 2, "vldac on numberline": 2}
    assert figures == [(lines, "eval/success_rate")]


def test_the_figure_has_training_success_unless_every_run_has_a_held_out_curve(fake_scripts, figures):
    make_run("a")
    (make_run("b", "--lr", 0.02) / "metrics.jsonl").write_text('{"step": 4096, "seconds": 60}\n')
    tables.main(["a", "b"])
    assert figures == [({"vldac on numberline lr=0.04": 1, "vldac on numberline lr=0.02": 1}, "success")]


def test_another_setting_budget_or_history_makes_another_row(fake_scripts, capsys):
    make_run("runs/a")
    make_run("runs/b", "--seed", 1, "--clip", 0.3)
    make_run("runs/c", "--seed", 1, "--total-steps", 8192)
    write_adapter(make_run("runs/d", "--seed", 1), 1024)
    changed_run = make_run("runs/e", "--seed", 2)
    changes = [{"step": 512, "setting": "lr", "from": 0.1, "to": 0.04}]
    update_settings(changed_run, provenance=read_provenance(changed_run) | {"changes": changes})
    tables.main(["runs"])

    markdown = capsys.readouterr().out
    assert "| Method | Environment | total_steps | clip | changes | stopped at |" in markdown
    assert [row[2:6] for row in read_rows(markdown)] == [
        ["4096", "0.2", "", ""],
        ["4096", "0.3", "", ""],
        ["8192", "0.2", "", ""],
        ["4096", "0.2", "", "1024"],
        ["4096", "0.2", "lr 0.1 to 0.04 at step 512", ""],
    ]


@pytest.mark.parametrize("has_run_id", [True, False])
def test_a_copy_of_a_run_is_not_a_second_seed(has_run_id, fake_scripts, capsys):
    run_directory = make_run("runs/original")
    if not has_run_id:
        update_settings(run_directory, provenance={})
    write_adapter(shutil.copytree(run_directory, Path("runs/backup")), 1024)
    make_run("runs/other", "--seed", 1)
    tables.main(["runs", "runs/other", "--episodes", "8"])

    output = capsys.readouterr()
    assert read_rows(output.out) == [["vldac", "numberline", "4096", "8", "0.375", "0.00 to 1.00", "0.25 0.50", "0.38"]]
    assert "runs/backup repeats runs/original" in output.err


def test_only_a_score_of_the_same_protocol_is_reused(fake_scripts, capsys):
    run_directory = make_run("run")
    other_protocols = {
        "env": "sokoban",
        "policy": "base",
        "model": "other",
        "step": 1024,
        "seed": 1,
        "episodes": 4,
        "blind": True,
        "greedy": True,
        "frames": 9,
        "image_size": 9,
        "max_episode_steps": 99,
        "task_data": {"svg_data": "1a2b"},
    }
    for name, value in other_protocols.items():
        save_score(run_directory, make_score(run_directory, 8, 1.0) | {name: value})
    tables.main(["run", "--episodes", "8"])
    assert read_rows(capsys.readouterr().out)[0][4] == "0.250"

    save_score(run_directory, make_score(run_directory, 16, 0.75))
    tables.main(["run", "--episodes", "16"])
    assert read_rows(capsys.readouterr().out)[0][4] == "0.750"
    assert fake_scripts.commands == [["eval.py", "run", "--episodes", "8", "--json"]]


def test_the_checkpoint_selects_the_score_and_a_run_without_it_fails(fake_scripts, capsys):
    run_directory = make_run("a")
    write_adapter(run_directory, 1024, "adapters/best")
    save_score(run_directory, make_score(run_directory, 8, 0.5))
    save_score(run_directory, make_score(run_directory, 8, 0.75, step=1024))
    make_run("b", "--clip", 0.3)
    with pytest.raises(RunError, match=r"failed rows; see runs/tables/logs/b-\w+\.log"):
        tables.main(["a", "b", "--episodes", "8", "--checkpoint", "best"])
    markdown = capsys.readouterr().out
    assert "Checkpoint: best." in markdown
    assert [row[3:6] for row in read_rows(markdown)] == [["1024", "8", "0.750"], ["", "", "failed"]]


def test_a_damaged_run_is_a_failed_row(fake_scripts, capsys):
    make_run("a")
    (make_run("b") / "config.yaml").write_text("[")
    with pytest.raises(RunError, match="failed rows"):
        tables.main(["a", "b"])
    assert [(row[0], row[4]) for row in read_rows(capsys.readouterr().out)] == [("vldac", "0.250"), ("b", "failed")]


def test_only_a_named_script_is_passed_to_the_evaluation_of_its_runs(fake_scripts, fork_path):
    make_run("stock")
    run_directory = make_run("fork", script_path=fork_path)
    shutil.copy(fork_path, run_directory / "script.py")
    provenance = read_provenance(run_directory)
    provenance["script"]["prompt_builder"] = "Builder 1a2b"
    update_settings(run_directory, provenance=provenance)

    tables.main(["fork", "--episodes", "4"])
    tables.main(["stock", "fork", "--episodes", "8", "--script", "gspo.py"])
    assert [command[1:] for command in fake_scripts.commands] == [
        ["fork", "--episodes", "4", "--json"],
        ["stock", "--episodes", "8", "--json"],
        ["fork", "--episodes", "8", "--script", "gspo.py", "--json"],
    ]
    with pytest.raises(UsageError, match=r"--script gspo\.py .* trained none of these runs"):
        tables.main(["stock", "--script", "gspo.py"])


def test_a_directory_that_is_named_like_a_table_needs_a_path(fake_scripts, capsys):
    make_run("loop")
    assert tables.TableConfig(("loop",)).mode == "a named table"
    tables.main(["./loop"])
    assert [row[:2] for row in read_rows(capsys.readouterr().out)] == [["vldac", "numberline"]]


def test_released_runs_are_tabulated_from_their_saved_scores(fake_scripts, capsys):
    run_directory = shutil.copytree(TESTS / "fixtures/format1/run_directories/vldac", "run")
    tables.main([run_directory, "--episodes", "8"])
    assert read_rows(capsys.readouterr().out)[0][:5] == ["vldac", "miniworld-onerooms6fast", "192", "8", "0.500"]
    assert fake_scripts.commands == []


def test_a_sweep_trains_each_combination_once(fake_scripts, fork_path, capsys):
    arguments = ["--sweep", "vldac.py", "gspo.py", *SWEEP_FLAGS, "--grid", "lr=2e-2,0.04"]
    tables.main([*arguments, "sequence-clip=0.1"])
    markdown = capsys.readouterr().out
    assert "| Method | Environment | lr | sequence_clip | Steps |" in markdown
    fork_label = get_fork_label(fork_path)
    assert [(row[0], row[2], row[3], row[8]) for row in read_rows(markdown)] == [
        ("vldac", "0.02", "", "0.25 0.50"),
        ("vldac", "0.04", "", "0.25 0.50"),
        (fork_label, "0.02", "0.1", "0.25 0.50"),
        (fork_label, "0.04", "0.1", "0.25 0.50"),
    ]
    assert [(config.seed, config.lr) for config in fake_scripts.configs[1::4]] == [(0, 0.04), (1, 0.04)]
    assert len(fake_scripts.configs) == 8

    fake_scripts.configs.clear()
    write_adapter(Path("runs/tables/grid/numberline-vldac-lr=0.02/seed1"), 1024)
    tables.main([*arguments, "sequence_clip=0.1"])
    assert capsys.readouterr().out == markdown
    assert [(config.resume, config.seed) for config in fake_scripts.configs] == [
        ("runs/tables/grid/numberline-vldac-lr=0.02/seed1", 1)
    ]


def test_a_grid_takes_booleans_tuples_and_presets(fake_scripts):
    grid = ["stop_gradient=true", "lora_layers=1 2,3", "config=rl4vlm-kl"]
    tables.main(["--sweep", "baselines", "--scale", "cpu", "--seeds", "1", "--grid", *grid])
    actual = [(config.stop_gradient, config.lora_layers, config.kl_coef) for config in fake_scripts.configs]
    assert actual == [(True, (1, 2), 0.02), (True, (3,), 0.02)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], r"--sweep missing\.py is no file"),
        (["vldac.py"], "the same run twice"),
        (["--grid", "lr=0.02,0.020"], "the same run twice"),
        (["--grid", "lr"], "NAME=VALUE,VALUE"),
        (["--grid", "lr=-1"], r"--lr is -1\.0"),
        (["--grid", "rate=1,2"], r"rate, which is no setting of vldac\.py"),
        (["--grid", "seed=1,2"], "use --seeds"),
        (["--grid", "env=sokoban"], "--flags has --env, which would override --grid"),
    ],
)
def test_an_invalid_sweep_is_refused_before_anything_is_written(arguments, message, fake_scripts, tmp_path):
    with pytest.raises(UsageError, match=message):
        tables.main([*SWEEP_FLAGS, "--sweep", "vldac.py", *arguments])
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sweep_trains_a_fork_and_reports_a_failing_one(smolvlm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")
    settings_path = write_settings_file(make_tiny_config(smolvlm), tmp_path)
    fork_path = tmp_path / "my fork.py"
    fork_path.write_text(STOCK_SCRIPT.read_text() + "\nIS_FORK = True\n")
    Path("broken.py").write_text(FORK_SOURCE + "\nif __name__ == '__main__':\n    raise ValueError('no loss')\n")
    arguments = ["--grid", "lr=0.01", "--seeds", "1", "--episodes", "8", f"--flags=--config {settings_path}"]
    with pytest.raises(RunError, match="failed rows"):
        tables.main(["--sweep", "broken.py", fork_path.name, *arguments])

    output = capsys.readouterr()
    failed_row, row = read_rows(output.out)
    assert "broken.py exited with status 1. ValueError: no loss" in output.err
    assert failed_row[5] == "failed"
    assert (row[0], *row[2:5]) == (get_fork_label(fork_path), "0.01", "64", "8")
    assert Path("runs/tables/grid/comparison.html").exists()

    tables.main(["runs/tables/grid", "--episodes", "8"])
    output = capsys.readouterr()
    assert read_rows(output.out) == [row[:2] + row[3:]]
    assert "python eval.py" not in output.err

"""tables.py's named tables: their rows, their captions, and which saved runs they reuse."""

import csv
import hashlib
import importlib
import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TESTS, make_tiny_config, read_jsonl, train_until_interrupted, write_settings_file
from table_helpers import FakeScripts, make_score, read_rows, update_settings, write_adapter

import vldac
from vldac_lib import scripts
from vldac_lib.cli import parse_config
from vldac_lib.commands import tables
from vldac_lib.errors import RunError, UsageError
from vldac_lib.harnesses import runner as harness_runner
from vldac_lib.reporting.formatting import format_table
from vldac_lib.reporting.table_definitions import TABLES, select_rows
from vldac_lib.reporting.table_specs import RowSpec, TableSpec, TrainingSpec
from vldac_lib.run_directory import read_adapter_step, read_raw_settings

LABEL_COLUMNS = ("Environment", "Method")


def list_trainings(scale):
    """Return the trainings of every table, with those that they start from."""
    trainings = set()
    for define_table in TABLES.values():
        for row in define_table(scale).rows:
            training = row.training
            while training:
                trainings.add(training)
                training = training.init
    return trainings


def register_toy_table(monkeypatch, *rows):
    table = TableSpec("Toy", LABEL_COLUMNS, list(rows), "made up")
    monkeypatch.setitem(TABLES, "toy", lambda scale: table)


def write_cached_score(run_directory, eval_flags, score):
    """Save `score` under the file name that version 0.2.0 gave it."""
    cache_key = repr((eval_flags, read_adapter_step(run_directory)))
    digest = hashlib.blake2b(cache_key.encode(), digest_size=6).hexdigest()
    (run_directory / "tables").mkdir(exist_ok=True)
    (run_directory / "tables" / f"{digest}.json").write_text(json.dumps(score))


@pytest.fixture
def fake_scripts(monkeypatch):
    return FakeScripts(monkeypatch)


@pytest.fixture
def run_tables(tmp_path, fake_scripts):
    def run(name, *flags):
        tables.main([name, "--scale", "cpu", "--seeds", "1", "--episodes", "8", "--out", str(tmp_path), *flags])

    return run


@pytest.fixture
def released_run(tmp_path):
    """The row numberline/vldac of `methods`, with the settings and the files that the released tables.py wrote."""
    run_directory = shutil.copytree(ROOT / "results/methods-cpu/vldac/seed0", tmp_path / "cpu/numberline-vldac/seed0")
    write_adapter(run_directory, 4096)
    command = "vldac.py --config cpu --env numberline --reply thoughts --max-reply-tokens 4 --total-steps 4096 --seed 0"
    run_directory.with_suffix(".command").write_text(command)
    write_cached_score(run_directory, ["--episodes", "8"], make_score(run_directory, 8, 0.75))
    return run_directory


def test_cells_and_the_caption_stay_text_in_each_format():
    rows = [["a|b <i>", "5% & \\input{z}"], ["[x]\n\n_y_", "--lr $1"]]
    texts = format_table("A_b <c>\n\nd", ["x", "y"], rows)
    assert texts["markdown"].splitlines()[0] == r"A_b \<c> d"
    assert texts["markdown"].splitlines()[-2:] == [r"| a\|b \<i> | 5% & \\input{z} |", r"| \[x] \_y\_ | --lr \$1 |"]
    assert r"a\textbar{}b \textless{}i\textgreater{} & 5\% \& \textbackslash{}input\{z\} \\" in texts["latex"]
    assert r"{[}x] \_y\_ & -{}-lr \$1 \\" in texts["latex"]
    assert r"\caption{A\_b \textless{}c\textgreater{} d}" in texts["latex"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("\t@SUM(A1)", "'@SUM(A1)"),
        ("-2+A1", "'-2+A1"),
        ("+A1", "'+A1"),
        ("-2.48", "-2.48"),
        ("+1e-05", "+1e-05"),
        ("a,b", "a,b"),
    ],
)
def test_csv_has_no_formulas_and_keeps_numbers(cell, expected):
    text = format_table(cell, [cell], [[cell]])["csv"]
    assert list(csv.reader(io.StringIO(text))) == [[expected, "Protocol"], [expected, expected]]


@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_every_training_has_its_own_name_and_a_valid_command(scale):
    trainings = list_trainings(scale)
    assert len({training.name for training in trainings}) == len(trainings)
    for training in trainings:
        script_name, *flags = training.command.split()
        script = importlib.import_module(f"vldac_lib.commands.{Path(script_name).stem}")
        config = parse_config(script.Config, flags)
        assert ("Qwen2" in config.model) == (scale == "paper")


def test_the_commands_of_version_0_2_0_are_unchanged():
    """A released run is reused only under the same name and settings."""
    lines = set()
    for scale in ("cpu", "paper"):
        for training in list_trainings(scale):
            init_flag = f" --init {training.init.name}" if training.init else ""
            lines.add(f"{scale}/{training.name}: {training.command}{init_flag}")
    released_lines = Path(__file__).with_name("released_commands.txt").read_text().splitlines()
    assert set(released_lines) <= lines


def test_a_released_run_is_reused_and_its_schedule_is_stated(released_run, run_tables, fake_scripts, capsys):
    run_tables("methods", "--rows", "vldac")
    markdown = capsys.readouterr().out
    assert fake_scripts.commands == []
    assert read_rows(markdown) == [["numberline", "vldac", "4096", "8", "0.750", "0.41 to 0.93", "0.75", "0.75"]]
    assert "decay the learning rate over 36 updates, not over their budget: numberline-vldac/seed0." in markdown


def test_a_run_of_a_fork_is_not_reused(released_run, run_tables):
    script = {"name": "vldac", "base": "vldac", "digest": "1a2b3c4d", "is_fork": True}
    update_settings(released_run, provenance={"script": script})
    with pytest.raises(UsageError, match=r"is a run of vldac@1a2b3c, not of the built-in vldac\.py"):
        run_tables("methods")


def test_a_run_whose_rate_was_changed_midway_is_not_reused(released_run, run_tables):
    update_settings(released_run, provenance={"changes": [{"step": 512, "setting": "lr", "from": 1.0, "to": 0.04}]})
    with pytest.raises(UsageError, match=r"lr 1\.0 to 0\.04 at step 512"):
        run_tables("methods")


def test_a_script_that_was_edited_in_place_does_not_train_a_row(run_tables, fake_scripts, tmp_path, monkeypatch):
    edited_path = tmp_path / "vldac.py"
    edited_path.write_text("LOSS_SCALE = 2\n")
    monkeypatch.setattr(scripts, "get_command_path", lambda name: edited_path)
    with pytest.raises(UsageError, match=r"vldac\.py has been modified"):
        run_tables("methods")
    assert fake_scripts.commands == []


def test_a_directory_that_no_table_created_is_not_removed(run_tables, tmp_path):
    notes_path = tmp_path / "cpu" / "numberline-vldac" / "seed0" / "notes.txt"
    notes_path.parent.mkdir(parents=True)
    notes_path.touch()
    with pytest.raises(UsageError, match=r"trained by another command \(unknown\)"):
        run_tables("methods")
    assert notes_path.exists()


def test_an_adapter_without_its_settings_is_not_removed(released_run, run_tables):
    (released_run / "config.yaml").unlink()
    with pytest.raises(RunError, match="failed rows"):
        run_tables("methods", "--rows", "vldac")
    assert read_adapter_step(released_run) == 4096


def test_a_config_in_flags_adds_to_the_presets_of_each_row(run_tables, tmp_path):
    settings_path = tmp_path / "small.yaml"
    settings_path.write_text("num_envs: 4")
    run_tables("stabilisers", f"--flags=--config {settings_path}")
    actual = {}
    for run_directory in tmp_path.glob("cpu/oneroom-*/seed0"):
        settings = read_raw_settings(run_directory)
        assert settings["num_envs"] == 4
        stabilisers = (settings["kl_coef"], settings["warmup_updates"], settings.get("stop_gradient"))
        actual[run_directory.parent.name.removeprefix("oneroom-")] = stabilisers
    assert actual == {
        "rl4vlm": (0, 0, False),
        "rl4vlm-warmup": (0, 1, False),
        "rl4vlm-stop-gradient": (0, 0, True),
        "rl4vlm-kl": (0.02, 0, False),
        "rl4vlm-all": (0.02, 1, True),
        "vldac": (0.02, 1, None),
    }


def test_a_machine_preset_in_flags_replaces_that_of_the_scale(run_tables, tmp_path):
    run_tables("stabilisers", "--rows", "rl4vlm-warmup", "--flags=--config=gpu-24gb")
    command = shlex.split((tmp_path / "cpu/oneroom-rl4vlm-warmup/seed0.command").read_text())
    assert command[command.index("--config") + 1] == "rl4vlm-warmup,gpu-24gb"


@pytest.mark.parametrize(
    ("saved_text", "message"),
    [("clip: 0.3", r"--clip 0\.3, but its row now resolves to 0\.2"), ("lr_decay_updates: 36", "updates 36, but")],
)
def test_an_edited_yaml_file_does_not_reuse_old_runs(saved_text, message, run_tables, fake_scripts, tmp_path):
    settings_path = tmp_path / "small.yaml"
    settings_path.write_text(saved_text)
    arguments = ("methods", "--rows", "vldac", f"--flags=--config {settings_path}")
    run_tables(*arguments)
    settings_path.write_text(f"{saved_text}\nworkers: 1")  # it does not affect results
    run_tables(*arguments)
    assert fake_scripts.get_script_names() == ["vldac.py", "eval.py"]
    settings_path.write_text("")
    with pytest.raises(UsageError, match=message):
        run_tables(*arguments)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("stabilisers", "--kl-coef 0.1", r"--kl-coef from 0\.0 to 0\.1 in the row oneroom/rl4vlm,"),
        ("stabilisers", "--config {path}", "--warmup-updates from 0 to 3 in the row oneroom/rl4vlm,"),
        ("methods", "--env sokoban", "--env from numberline to sokoban"),
        ("sweep", "--lr 0.1", r"--lr from 0\.05 to 0\.1 in the row vldac/--lr 0\.05,"),
    ],
)
def test_flags_that_override_a_label_are_refused(name, flags, message, run_tables, fake_scripts, tmp_path):
    settings_path = tmp_path / "small.yaml"
    settings_path.write_text("warmup_updates: 3")
    with pytest.raises(UsageError, match=message):
        run_tables(name, f"--flags={flags.format(path=settings_path)}")
    assert fake_scripts.commands == []


def test_the_rate_in_a_label_is_the_one_that_ran(run_tables, fake_scripts, capsys):
    run_tables("sweep", "--rows", "vldac", "--flags=--model other/model")
    assert [row[1] for row in read_rows(capsys.readouterr().out)] == ["--lr 0.0001", "--lr 0.0002", "--lr 0.0004"]
    assert [config.lr for config in fake_scripts.configs] == [0.0001, 0.0002, 0.0004]


def test_rows_are_selected_by_their_labels():
    table = select_rows(TABLES["rl4vlm"]("cpu"), ["OneRoom/vldac", "hall*"])
    assert [row.labels for row in table.rows] == [("hallway", "vldac"), ("hallway", "rl4vlm"), ("oneroom", "vldac")]


def test_a_failed_row_is_shown_and_the_others_print(run_tables, fake_scripts, tmp_path, capsys):
    fake_scripts.failing_directory = tmp_path / "cpu/numberline-vldac/seed0"
    log_path = tmp_path / "cpu/numberline-vldac/seed0.log"
    with pytest.raises(RunError, match="failed rows"):
        run_tables("methods", "--rows", "random", "vldac", "grpo")
    rows = read_rows(capsys.readouterr().out)
    assert [row[4] for row in rows] == ["failed", "failed", "0.250"]
    assert rows[0][5] == f"see {log_path}"
    assert "simulated failure" in log_path.read_text()
    assert fake_scripts.get_script_names() == ["vldac.py", "baselines.py", "eval.py"]  # two rows share the first

    fake_scripts.failing_directory = None
    run_tables("methods", "--rows", "vldac")
    assert read_rows(capsys.readouterr().out)[0][4] == "0.250"


def test_a_row_that_starts_from_another_run_is_reused(run_tables, fake_scripts):
    for _ in range(2):
        run_tables("vagen", "--rows", "full")
    assert fake_scripts.get_script_names() == ["imitate.py", "imitate.py", "vagen.py", "eval.py"]


def test_the_caption_states_the_tasks_and_the_departures(run_tables, fake_scripts, capsys):
    fake_scripts.tasks = "generated games"
    run_tables("rl4vlm", "--rows", "alfworld/vldac")
    caption = capsys.readouterr().out.splitlines()[0]
    assert "Tasks: alfworld (generated games)." in caption
    assert "protocol: another model than Qwen2-VL-7B-Instruct; held-out instead of training episodes;" in caption
    assert "ALFWorld without THOR's frames; other values of lr, gamma," in caption


def test_transfer_shows_fractions_as_percentages_and_the_training_tasks(run_tables, fake_scripts, monkeypatch, capsys):
    monkeypatch.setattr(harness_runner, "check_harness", lambda harness, sampler: None)
    fake_scripts.tasks = "600 generated products"
    run_tables("transfer", "--rows", "*cot, text", "VSI-Bench", "ERQA", "VisualWebBench", "--lmms-eval=--sampler auto")
    markdown = capsys.readouterr().out
    percentages = ["25", "50", "+25", "+10 to +40", "40"]
    assert [row[1:-1] for row in read_rows(markdown)] == [
        ["BALROG cot, text", "", "not run", "", "", "", "", ""],
        ["VSI-Bench", "0", "route_planning (%)", *percentages],
        ["ERQA", "0", "route_planning (%)", *percentages],
        ["ERQA", "0", "size (%)", *percentages],
        ["VisualWebBench", "0", "route_planning", "0.25", "0.5", "+0.25", "+0.1 to +0.4", "40"],
        ["VisualWebBench", "0", "size", "0.25", "0.5", "+0.25", "+0.1 to +0.4", "40"],
    ]
    assert "webshop (600 generated products)." in markdown


def test_transfer_checks_its_harnesses_before_it_trains(run_tables, fake_scripts, tmp_path):
    with pytest.raises(UsageError, match="missing-python"):
        run_tables("transfer", f"--lmms-eval=--harness-python {tmp_path / 'missing-python'}")
    assert fake_scripts.commands == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ablations"], "there is no table ablations"),
        ([], "name either run directories"),
        (["loop", "."], r"For a directory, write \./loop"),
        (["loop", "--seeds", "0"], "--seeds is 0"),
        (["loop", "--flags=--model 'a"], "--flags is .* cannot be split"),
        (["loop", "--flags=--seed 4"], "--flags has --seed"),
        (["loop", "--flags=--group-size 2"], r"vldac\.py does not accept"),
        (["loop", "--rows", "hallway/grpo"], "matches no row. The rows are: hallway/vldac; hallway/loop;"),
        (["loop", "--grid", "lr=1"], "--grid does not apply to a named table"),
        (["loop", "--checkpoint", "first"], "--checkpoint is first"),
        (["."], "--scale does not apply to run directories"),
        (["transfer"], "needs --balrog, --lmms-eval or both"),
    ],
)
def test_invalid_flags_are_refused_before_anything_is_written(arguments, message, tmp_path, fake_scripts):
    with pytest.raises(UsageError, match=message):
        tables.main(["--scale", "cpu", "--out", str(tmp_path), *arguments])
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_table_resumes_an_interrupted_run(smolvlm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")
    settings_path = write_settings_file(make_tiny_config(smolvlm), tmp_path)
    register_toy_table(
        monkeypatch, RowSpec(("colors", "vldac"), TrainingSpec("toy", f"vldac.py --config {settings_path}"))
    )
    run_directory = tmp_path / "cpu" / "toy" / "seed0"
    train_until_interrupted(make_tiny_config(smolvlm, out=str(run_directory)), 2)
    capsys.readouterr()

    tables.main(["toy", "--scale", "cpu", "--seeds", "1", "--episodes", "20", "--out", str(tmp_path)])
    (row,) = read_rows(capsys.readouterr().out)
    assert row[2:5] == ["64", "20", f"{vldac.evaluate(run_directory, episodes=20)['success_rate']:.3f}"]
    assert [line["step"] for line in read_jsonl(run_directory / "metrics.jsonl")] == [16, 32, 48, 64]
    assert {path.suffix for path in (tmp_path / "cpu").glob("toy*.*")} == {".md", ".tex", ".csv", ".html", ".png"}

"""Run directories that version 0.2.0 wrote, and what that version computed from them. See fixtures/format1."""

import importlib
import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import TESTS, read_jsonl, read_untimed_metrics, resume_run

import vldac
from vldac_lib import checkpoint
from vldac_lib.commands import export, report
from vldac_lib.run_directory import read_script_record

FIXTURES = TESTS / "fixtures" / "format1"
RUN_NAMES = sorted(path.stem for path in (FIXTURES / "expected").glob("*.json"))
OUTCOME_METRICS = ("success_rate", "episode_return")
TEXT_RUN_NAMES = [name for name in RUN_NAMES if name != "dwell"]


@pytest.fixture
def fixture_root(tmp_path):
    root = shutil.copytree(FIXTURES, tmp_path / "format1")
    for path in (root / "run_directories").rglob("*"):
        if path.suffix in (".yaml", ".json"):
            path.write_text(path.read_text().replace("FIXTURE_ROOT", str(root)))
    return root


def read_expected(name):
    return json.loads((FIXTURES / "expected" / f"{name}.json").read_text())


def import_training_script(name):
    return importlib.import_module(f"vldac_lib.commands.{read_expected(name)['script']}")


def assert_metrics_match(actual_lines, expected_lines):
    """Later versions may log further metrics. The two training outcomes count other episodes than they did."""
    for actual, expected in zip(actual_lines, expected_lines, strict=True):
        for name, value in expected.items():
            if not name.startswith(OUTCOME_METRICS):
                tolerant_value = pytest.approx(value, rel=2e-3, abs=1e-4) if isinstance(value, float) else value
                assert actual[name] == tolerant_value, name


def assert_adapters_match(actual, expected):
    # Adam normalizes each gradient, so rounding in a near-zero one moves its weight by a fraction of the rate.
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def test_every_training_script_has_a_fixture():
    assert {read_expected(name)["script"] for name in RUN_NAMES} == {"vldac", "baselines", "imitate", "vagen", "dwell"}


@pytest.mark.parametrize("name", RUN_NAMES)
def test_the_same_settings_and_seed_give_the_same_updates(name, fixture_root):
    released_run = fixture_root / "run_directories" / name
    new_run = fixture_root / "new"
    import_training_script(name).main(["--config", str(released_run / "config.yaml"), "--out", str(new_run)])

    assert len(read_untimed_metrics(released_run)) >= 3
    assert_metrics_match(read_untimed_metrics(new_run), read_untimed_metrics(released_run))
    assert read_jsonl(new_run / "episodes.jsonl") == read_jsonl(released_run / "episodes.jsonl")
    assert_adapters_match(checkpoint.load_adapter(new_run), checkpoint.load_adapter(released_run))


@pytest.mark.parametrize("name", RUN_NAMES)
def test_a_run_resumes_as_it_would_have(name, fixture_root):
    run_directory = fixture_root / "run_directories" / name
    expected = read_expected(name)
    saved_lines = read_untimed_metrics(run_directory)
    resume_run(run_directory, "--total-steps", expected["resume_total_steps"], script=import_training_script(name))

    assert_metrics_match(read_untimed_metrics(run_directory), saved_lines + expected["resumed_metrics"])
    expected_adapter = safetensors.torch.load_file(FIXTURES / "expected" / f"{name}-resumed.safetensors")
    assert_adapters_match(checkpoint.load_adapter(run_directory), expected_adapter)
    assert read_script_record(run_directory).label == expected["script"]


@pytest.mark.parametrize("name", RUN_NAMES)
def test_a_run_has_the_same_held_out_outcomes(name, fixture_root):
    expected_outcomes = read_expected(name)["outcomes"]
    result = vldac.evaluate(fixture_root / "run_directories" / name, episodes=8)
    assert result["outcomes"] == expected_outcomes


@pytest.mark.parametrize("name", TEXT_RUN_NAMES)
def test_a_run_exports_the_same_weights(name, fixture_root):
    export.main([str(fixture_root / "run_directories" / name), str(fixture_root / "merged")])
    weights = safetensors.torch.load_file(fixture_root / "merged" / "model.safetensors")
    expected_checksums = read_expected(name)["export_checksums"]
    checksums = {key: float(weights[key].double().abs().sum()) for key in expected_checksums}
    assert checksums and checksums == pytest.approx(expected_checksums, rel=1e-6)


def test_the_report_shows_every_run_with_its_saved_score(fixture_root):
    report.main([str(fixture_root / "run_directories")])
    page = (fixture_root / "run_directories" / "report.html").read_text()
    for name in RUN_NAMES:
        (score_path,) = (fixture_root / "run_directories" / name).glob("scores/*.json")
        assert f"run_directories/{name}" in page
        assert f"<td>{json.loads(score_path.read_text())['success_rate']:.3f}</td>" in page


def test_another_built_in_script_refuses_to_resume_a_run(fixture_root):
    with pytest.raises(vldac.UsageError, match="is a run of baselines, and this script is vldac"):
        resume_run(fixture_root / "run_directories" / "grpo")

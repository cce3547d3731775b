"""The report in a real browser with no network, and the intervals behind it."""

import json
import shutil
from dataclasses import replace

import pytest
from helpers import make_tiny_config, start_script, wait_for_success
from playwright.sync_api import sync_playwright

import vldac
from vldac_lib.commands import report
from vldac_lib.errors import UsageError
from vldac_lib.reporting.episode_viewer import load_viewer_episodes
from vldac_lib.reporting.html_report import write_report
from vldac_lib.reporting.records import read_json, read_jsonl, read_run
from vldac_lib.reporting.seed_scores import estimate_success

MARKUP = '</script><img src=x onerror="document.title=1"><b>{{ 7 * 7 }}</b><!--'


@pytest.fixture(scope="module")
def runs_directory(make_random_model, tmp_path_factory):
    """Two seeds of one config (a, b) and one seed of another (c), all evaluated."""
    directory = tmp_path_factory.mktemp("runs")
    config = make_tiny_config(make_random_model("smolvlm"), env="toy_envs:LongColors-v0")
    for name, changes in {"a": {}, "b": {"seed": 1}, "c": {"lr": 0.5e-2}}.items():
        run_directory = vldac.train(replace(config, out=str(directory / name), **changes))
        vldac.evaluate(run_directory, episodes=8)
    return directory


def insert_markup(run_directory):
    """Put MARKUP wherever the saved episode has text from a model or an environment."""
    (path,) = run_directory.glob("episodes/*.json")
    episode = json.loads(path.read_text())
    episode["world"] = MARKUP
    episode["turns"][1] |= {"reply": MARKUP, "text": MARKUP, "action": None, "reward": 0.5, "penalty": 1, "value": 0.25}
    belief = {"said": MARKUP, "truth": "goal above", "score": 0.5}
    episode["turns"][2] |= {"beliefs": {"perception": belief}, "reward": 1, "bonuses": {"perception": 0.25}}
    path.write_text(json.dumps(episode))


def test_the_page_works_offline_and_markup_stays_text(runs_directory, tmp_path):
    directory = shutil.copytree(runs_directory, tmp_path / "runs")
    insert_markup(directory / "a")
    (directory / "c").rename(directory / "<i>c")
    wait_for_success(start_script("report.py", directory))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        requested_urls = []
        errors = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((directory / "report.html").as_uri())
        page.select_option("#episode", index=1)
        first_frame = page.get_attribute("#frame", "src")

        page.fill("#turn", "1")
        assert page.inner_text("#reply") == MARKUP
        assert page.inner_text("#prompt").endswith(MARKUP)
        assert "Name the colour" in page.inner_text("#prompt")
        assert "invalid" in page.inner_text("#action")
        assert page.inner_text("#value") == "0.25"
        assert page.inner_text("#reward").startswith("-0.5 = 0.5")
        assert page.get_attribute("#frame", "src") != first_frame
        assert not page.is_visible("#beliefs")

        page.fill("#turn", "2")
        assert page.locator("#beliefs td").all_inner_texts() == ["perception", MARKUP, "goal above", "0.5"]
        assert page.inner_text("#reward") == "1.25 = 1 from the environment \u2212 0 penalty + 0.25 perception"

        loaded_images = page.evaluate("[...document.images].filter(image => image.naturalWidth).map(image => image.id)")
        assert loaded_images == ["outcome-chart", "diagnostic-chart", "frame"]
        assert page.title().startswith("vldac")
        assert not page.query_selector("i, td b, option b")
        assert not errors
        assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
        seed_counts = page.locator("#scores td:nth-child(5)").all_inner_texts()
        assert sorted(seed_counts) == ["1", "2"]
        assert page.locator(".script").all_inner_texts() == ["Trained by vldac.py."] * 2


def test_training_writes_a_report_whose_episodes_have_frames_and_values(runs_directory):
    assert "Name the colour" in (runs_directory / "a" / "report.html").read_text()
    (episode,) = load_viewer_episodes(runs_directory / "a")
    assert len(episode["frames"]) == 7
    assert all(isinstance(turn["value"], float) for turn in episode["turns"])


def test_the_interval_over_seeds_is_students_and_no_narrower_than_wilsons():
    def estimate(*success_rates):
        return estimate_success([{"success_rate": rate, "episodes": 100} for rate in success_rates])

    assert estimate(0.4, 0.5, 0.6) == pytest.approx((0.5, 0.2516, 0.7484), abs=1e-4)  # 4.303 * 0.1 / sqrt(3)
    assert estimate(0.5, 0.5) == estimate(0.5) == pytest.approx((0.5, 0.4038, 0.5962), abs=1e-4)  # Wilson's


def test_a_line_being_written_is_skipped_and_a_corrupt_line_names_its_file(runs_directory, tmp_path):
    run_directory = shutil.copytree(runs_directory / "a", tmp_path / "run")
    with (run_directory / "metrics.jsonl").open("a") as file:
        print('{"step": 8', end="", file=file, flush=True)
        assert len(read_run(run_directory).metrics) == 4
        print(file=file, flush=True)
        with pytest.raises(UsageError, match=r"metrics\.jsonl"):
            write_report([run_directory], tmp_path / "report.html")


def test_a_missing_log_is_empty_and_a_missing_json_file_is_an_error(tmp_path):
    assert read_jsonl(tmp_path / "metrics.jsonl") == []
    with pytest.raises(UsageError, match=r"cannot read .*score\.json"):
        read_json(tmp_path / "score.json")


def test_the_command_refuses_a_directory_without_runs_and_an_output_that_is_not_html(runs_directory, tmp_path):
    with pytest.raises(UsageError, match="is not a run directory"):
        report.main([str(tmp_path)])
    with pytest.raises(UsageError, match=r"must end in \.html"):
        report.main([str(runs_directory), "--out", str(tmp_path / "config.yaml")])
    assert not any(tmp_path.iterdir())

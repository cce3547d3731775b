"""Copies of vldac.py: the manual's examples, and how a run is tied to its script."""

import json
import math
import shutil

import pytest
import torch
import yaml
from fork_examples import FORK_NAMES, read_python_blocks, write_example_fork, write_fork
from helpers import ROOT, assert_runs_are_identical, make_tiny_config, read_jsonl, resume_run

import vldac
from vldac_lib import checkpoint, scripts
from vldac_lib.commands import report
from vldac_lib.errors import UsageError
from vldac_lib.model.batch import TokenBatch
from vldac_lib.run_directory import read_script_record

SETTINGS = {"env": "toy_envs:LongColors-v0", "reply": "thoughts", "total_steps": 32}


def load_example_fork(name, directory):
    return scripts.import_script(write_example_fork(name, directory))


def train_script(script, model, run_directory, **settings):
    return script.train(make_tiny_config(model, script.Config, out=str(run_directory), **SETTINGS | settings))


def read_saved_prompts(directory):
    return [turn["text"] for path in sorted(directory.glob("*.json")) for turn in json.loads(path.read_text())["turns"]]


def test_the_released_digests_are_those_of_the_built_in_scripts():
    assert scripts.read_released_digests() == scripts.compute_built_in_digests(), "run `make script-digests`"


def test_the_manual_has_three_forks():
    assert len(read_python_blocks("forks.md")) == len(FORK_NAMES)


@pytest.mark.parametrize("name", FORK_NAMES)
def test_an_example_fork_trains_resumes_exactly_and_is_evaluated(name, smolvlm, tmp_path):
    fork = load_example_fork(name, tmp_path)
    uninterrupted_run = train_script(fork, smolvlm, tmp_path / "uninterrupted", total_steps=64)
    resumed_run = train_script(fork, smolvlm, tmp_path / "resumed")
    resume_run(resumed_run, "--total-steps", 64, script=fork)
    assert_runs_are_identical(uninterrupted_run, resumed_run)

    stock_run = train_script(vldac, smolvlm, tmp_path / "stock", total_steps=64)
    fork_adapter = checkpoint.load_adapter(resumed_run)
    assert not any(torch.equal(fork_adapter[key], weight) for key, weight in checkpoint.load_adapter(stock_run).items())
    assert (resumed_run / "script.py").read_text() == (tmp_path / f"{name}.py").read_text()
    assert vldac.evaluate(resumed_run, episodes=2, script=tmp_path / f"{name}.py")["episodes"] == 2


def test_the_gspo_loss_by_hand(tmp_path):
    fork = load_example_fork("gspo", tmp_path)
    zeros = torch.zeros(2, 3)
    columns = {"old_logprobs": zeros, "sampler_logprobs": zeros, "advantages": torch.tensor([2.0, 2.0])}
    batch = TokenBatch([None, None], columns | {"loss_mask": torch.tensor([[True, True, False]] * 2)})
    logprobs = torch.tensor([[4.0, 1 / 16, 9.0], [4.0, 1.0, 9.0]]).log()  # geometric means of 0.5 and 2
    losses = fork.compute_policy_loss(fork.Config(sequence_clip=0.25), logprobs, batch)
    assert losses.tolist() == pytest.approx([-2 * 0.5, -2 * 1.25])


def test_shaping_changes_the_value_targets_and_not_the_reported_return(smolvlm, tmp_path):
    fork = load_example_fork("shaping", tmp_path)
    settings = {"env": "toy_envs:Endless-v0", "rollout_steps": 3, "total_steps": 12, "gamma": 0, "warmup_updates": 0}
    settings["lr"] = 1e-12
    run_directory = train_script(fork, smolvlm, tmp_path / "run", step_cost=-2.0, **settings)
    (metrics,) = read_jsonl(run_directory / "metrics.jsonl")
    assert metrics["value_loss"] == pytest.approx((1 + 2) ** 2)
    assert metrics["episode_return"] == 3


def test_a_fork_with_its_own_prompt_is_scored_only_under_that_prompt(smolvlm, tmp_path):
    fork = load_example_fork("history", tmp_path)
    run_directory = train_script(fork, smolvlm, tmp_path / "run", history_length=2)
    for policy in ("trained", "base"):
        with pytest.raises(UsageError, match="needs that script: name it with --script"):
            vldac.evaluate(run_directory, policy=policy)
    with pytest.raises(UsageError, match="needs that script"):
        vldac.load_agent(run_directory)
    with pytest.raises(UsageError, match="is not the code that trained"):
        vldac.evaluate(run_directory, script=ROOT / "vldac.py")

    vldac.evaluate(run_directory, episodes=1, script=run_directory / "script.py", save_episodes=tmp_path / "episodes")
    for directory in (run_directory / "episodes", tmp_path / "episodes"):
        action_counts = [text.count("left") + text.count("right") for text in read_saved_prompts(directory)]
        assert action_counts == [0, 1, 2, 2, 2, 2, 2]
    assert vldac.evaluate(run_directory, policy="random", episodes=1)["episodes"] == 1


def test_a_changed_prompt_module_is_refused(smolvlm, tmp_path, monkeypatch):
    module_source = "import vldac_lib\nclass Builder(vldac_lib.PromptBuilder):\n    greeting = {!r}\n"
    (tmp_path / "my_prompts.py").write_text(module_source.format("Hello"))
    changes = (
        "def make_prompt_builder(config):\n"
        "    import my_prompts\n"
        "    return my_prompts.Builder(**vars(lib.make_default_prompt_builder(config)))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fork_path = write_fork(tmp_path / "fork.py", changes)
    fork = scripts.import_script(fork_path)
    run_directory = train_script(fork, smolvlm, tmp_path / "run")

    (tmp_path / "my_prompts.py").write_text(module_source.format("Goodbye"))
    with pytest.raises(UsageError, match="does not give the prompt builder"):
        vldac.evaluate(run_directory, script=fork_path)
    with pytest.raises(UsageError, match="its prompt builder has changed"):
        resume_run(run_directory, script=fork)


def test_a_prompt_that_is_changed_outside_the_builder_is_refused(smolvlm, tmp_path):
    source = (ROOT / "vldac.py").read_text()
    agent = "lambda episodes, rngs: sampler.generate([lib.Prompt('Go.') for _ in episodes], rngs)"
    (tmp_path / "fork.py").write_text(source.replace("lib.SamplerAgent(sampler)", agent))
    with pytest.raises(UsageError, match="Change prompts in the script's make_prompt_builder"):
        train_script(scripts.import_script(tmp_path / "fork.py"), smolvlm, tmp_path / "run")


def test_a_fork_named_like_the_stock_script_is_another_method(smolvlm, tmp_path):
    changes = "def compute_reward(config, transition):\n    return -transition.reward\n"
    fork = scripts.import_script(write_fork(tmp_path / "project" / "vldac.py", changes))
    fork_run = train_script(fork, smolvlm, tmp_path / "runs" / "fork", seed=1)
    stock_run = train_script(vldac, smolvlm, tmp_path / "runs" / "stock")
    label = read_script_record(fork_run).label

    with pytest.raises(UsageError, match=f"is a run of {label}, and this script is vldac. .*script.py --resume"):
        resume_run(fork_run)
    with pytest.raises(UsageError, match=f"is a run of vldac, and this script is {label}"):
        resume_run(stock_run, script=fork)
    with pytest.raises(UsageError, match=f"is a run of {label}, and this script is gspo@"):
        resume_run(fork_run, script=load_example_fork("gspo", tmp_path))
    resume_run(fork_run, "--total-steps", 48, script=scripts.import_script(fork_run / "script.py"))
    assert read_script_record(fork_run).label == label

    report.main([str(tmp_path / "runs")])
    page = (tmp_path / "runs" / "report.html").read_text()
    assert f"{label} on toy_envs" in page and "vldac on toy_envs" in page and "2 seeds" not in page


def test_comments_docstrings_and_line_endings_do_not_make_a_fork(smolvlm, tmp_path):
    source = (ROOT / "vldac.py").read_text().replace("Return the PPO loss", "Give the PPO loss") + "# A note.\n"
    (tmp_path / "mine.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    run_directory = train_script(scripts.import_script(tmp_path / "mine.py"), smolvlm, tmp_path / "run")
    assert read_script_record(run_directory).label == "vldac"
    resume_run(run_directory, "--total-steps", 48)


@pytest.mark.parametrize(("old", "new"), [("> 0 and", "> 1 and"), ('"kl": None', '"kl": 0'), ("== 0:", "== 0.5:")])
def test_any_change_to_the_code_changes_the_digest(old, new, tmp_path):
    (tmp_path / "fork.py").write_text((ROOT / "vldac.py").read_text().replace(old, new))
    assert scripts.compute_digest(tmp_path / "fork.py") != scripts.compute_digest(ROOT / "vldac.py")


def test_a_forks_settings_are_unbounded_and_may_have_any_name(smolvlm, tmp_path):
    changes = (
        "@dataclass\n"
        "class Config(lib.Config):\n"
        "    aux_coef: float = 0.0\n"
        "    offset: int = -3\n"
        "    grid: int = 5\n"
        "    method: str = 'dwell'\n"
        "    suffix: str = ' Think.\\n'\n"
        "    lr: float = 0.125\n"
    )
    fork = scripts.import_script(write_fork(tmp_path / "fork.py", changes))
    assert (fork.Config(config="cpu").lr, fork.Config(config="cpu", lr=0.5).lr) == (0.125, 0.5)
    run_directory = train_script(fork, smolvlm, tmp_path / "run")
    resumed_config = fork.Config(resume=run_directory)
    assert (resumed_config.aux_coef, resumed_config.offset, resumed_config.suffix) == (0, -3, " Think.\n")
    assert math.isfinite(vldac.evaluate(run_directory, episodes=2, policy="base")["mean_return"])


def test_code_in_a_run_directory_is_not_executed_unless_it_is_named(smolvlm, tmp_path, monkeypatch):
    run_directory = train_script(load_example_fork("gspo", tmp_path), smolvlm, tmp_path / "run", env="frozenlake")
    marker_path = tmp_path / "executed"
    for name in ("script", "sitecustomize", "numpy", "my_env"):
        (run_directory / f"{name}.py").write_text(f"open({str(marker_path)!r}, 'w')")
    monkeypatch.chdir(run_directory)
    vldac.evaluate(".", episodes=1, max_episode_steps=2)
    vldac.load_agent(".")
    report.main(["."])

    settings = yaml.safe_load((run_directory / "config.yaml").read_text())
    for working_directory, env in ((run_directory, "my_env:Mine-v0"), (tmp_path, "run.my_env:Mine-v0")):
        (run_directory / "config.yaml").write_text(yaml.safe_dump(settings | {"env": env}))
        monkeypatch.chdir(working_directory)
        for open_run in (vldac.evaluate, vldac.load_agent):
            with pytest.raises(UsageError, match="never executed implicitly"):
                open_run(run_directory)
    assert not marker_path.exists()


def test_a_released_run_with_a_forks_setting_resumes_only_with_that_fork(smolvlm, tmp_path):
    fork = load_example_fork("gspo", tmp_path)
    run_directory = train_script(fork, smolvlm, tmp_path / "run")
    settings = yaml.safe_load((run_directory / "config.yaml").read_text())
    del settings["provenance"]["script"]
    (run_directory / "config.yaml").write_text(yaml.safe_dump(settings))
    shutil.move(run_directory / "script.py", tmp_path / "removed.py")

    with pytest.raises(UsageError, match="lacks the setting `sequence_clip`"):
        resume_run(run_directory)
    resume_run(run_directory, "--total-steps", 48, script=fork)
    assert read_script_record(run_directory).label.startswith("gspo@")

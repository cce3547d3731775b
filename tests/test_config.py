"""Presets, settings files and flags, and the order in which they apply."""

from types import SimpleNamespace

import pytest

import vldac
from vldac_lib.cli import parse_config
from vldac_lib.commands.eval import EvalConfig, make_agent_spec
from vldac_lib.errors import UsageError


def parse_flags(*flags):
    return parse_config(vldac.Config, [str(flag) for flag in flags])


def test_the_paper_preset_has_the_papers_settings():
    config = parse_flags("--config", "paper")
    assert (config.env, config.frames, config.max_episode_steps) == ("miniworld-oneroom", 4, 128)
    assert (config.total_steps, config.num_envs * config.rollout_steps) == (50_000, 512)
    assert (config.model, config.reply, config.max_reply_tokens) == ("Qwen/Qwen2-VL-7B-Instruct", "thoughts", 256)
    assert (config.lr, config.lr * config.lr_final_ratio, config.temperature) == pytest.approx((5e-5, 5e-7, 0.2))
    assert (config.gamma, config.gae_lambda) == (0.995, 0.99)
    assert (config.kl_coef, config.value_coef, config.clip) == (0.05, 0.25, 0.1)


def test_the_cpu_preset_is_automatic_without_cuda(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    config = parse_flags("--env", "miniworld")
    assert (config.env, config.max_episode_steps, config.dtype) == ("miniworld-onerooms6fast", 30, "float32")
    assert config.kl_coef > 0
    assert config.warmup_updates > 0
    assert capsys.readouterr().out.startswith("Settings: cpu + smolvlm-256m + flags")


@pytest.mark.parametrize(("memory_gib", "model_name"), [(79, "Qwen2-VL-7B"), (23, "Qwen3-VL-4B")])
def test_a_gpu_gets_the_preset_that_fits_and_smoke_keeps_the_cpu_model(memory_gib, model_name, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda: SimpleNamespace(total_memory=memory_gib * 2**30))
    assert model_name in parse_flags().model
    assert "SmolVLM-256M" in parse_flags("--config", "smoke").model


def test_a_models_preset_does_not_apply_to_another_model(tmp_path):
    (tmp_path / "other.yaml").write_text("model: some/other")
    for flags in (["--config", "cpu", "--model", "some/other"], ["--config", f"cpu,{tmp_path}/other.yaml"]):
        config = parse_flags(*flags)
        assert (config.lora_layers, config.lr) == ((), 2e-4)
    assert parse_flags("--config", "cpu", "--model", "copies/SmolVLM-256M").lora_layers == (11, 16, 17)


def test_files_apply_from_left_to_right_and_flags_last(tmp_path):
    (tmp_path / "a.yaml").write_text("gamma: 0.1\nclip: 0.1\nseed: 1")
    (tmp_path / "b.yaml").write_text("clip: 0.3\nseed: 2")
    config = parse_flags("--seed", 3, "--config", f"cpu,{tmp_path}/a.yaml,{tmp_path}/b.yaml")
    assert (config.dtype, config.gamma, config.clip, config.seed) == ("float32", 0.1, 0.3, 3)


def test_an_environments_step_limit_does_not_apply_to_another_environment(tmp_path):
    assert parse_flags("--config", "cpu", "--env", "MiniWorld-Hallway-v0").max_episode_steps == 128

    (tmp_path / "config.yaml").write_text("env: miniworld-onerooms6fast\nmax_episode_steps: 9\nframes: 1")
    same_env_config = make_agent_spec(EvalConfig(str(tmp_path), env="MiniWorld-OneRoomS6Fast")).config
    assert (same_env_config.max_episode_steps, same_env_config.frames) == (9, 1)
    other_env_config = make_agent_spec(EvalConfig(str(tmp_path), env="miniworld-tmaze")).config
    assert (other_env_config.max_episode_steps, other_env_config.frames) == (280, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_use_any_common_encoding_case_and_number_format(encoding, tmp_path):
    text = "# é\r\nLR: 1e-5\r\ntotal-steps: 5e4\r\nReply: Free\r\nstandardise_features: Yes\r\nvalue_lr: None\r\n"
    (tmp_path / "mine.YML").write_bytes(text.encode(encoding))
    config = parse_flags("--config", f"CPU, {tmp_path}/mine.YML")
    assert (config.lr, config.total_steps, config.reply) == (1e-5, 50_000, "free")
    assert config.standardise_features is True
    assert config.value_lr is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ngama: 0.9", "line 2: `gama` is not a setting. Did you mean `gamma`"),
        ("lr: 1\nLR: 2", "`lr` is set twice"),
        ("lr: 0,5", "`lr` must be float, not '0,5'"),
        ("epochs: 1.5", "`epochs` must be int"),
        ("reply: json", "must be .*'thoughts'"),
        ("lr: {a: 1}", "not this list or mapping"),
        ("gamma: 1.5", "--gamma is 1.5; it must be 0 or more and at most 1"),
        ("temperature: 0", "--temperature is 0.0; it must be above 0"),
        ("wandb: false", "`wandb` must be str"),
        ("lr: nan", "--lr is nan"),
        ("- lr", "must hold `name: value` lines"),
        ("lr: [1", "cannot be read"),
        ("env: miniworld-halway", "Choose from miniworld-oneroom"),
        pytest.param("lr: " + "[" * 5000, "cannot be read", id="deep"),
        pytest.param("#" * 70_000, "too large", id="large"),
    ],
)
def test_an_invalid_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "invalid.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        parse_flags("--config", tmp_path / "invalid.yaml")

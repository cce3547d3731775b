"""Exporting a run as a merged model."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers
from helpers import (
    WHITENED,
    compute_stock_logprobs,
    make_mixed_prompts,
    make_prompt_builder,
    make_tiny_config,
    sample_completions,
    score_completions,
)

import vldac
from vldac_lib import checkpoint
from vldac_lib.commands import export
from vldac_lib.errors import UsageError
from vldac_lib.factories import make_policy
from vldac_lib.merge import export_merged_model
from vldac_lib.run_directory import ADAPTER_WEIGHTS_NAME, get_kept_adapter_directory


@pytest.mark.parametrize("settings", [{}, WHITENED], ids=["random", "whitened"])
def test_stock_transformers_loads_the_export_as_the_trained_policy(model, settings, tmp_path):
    config = make_tiny_config(model, out=str(tmp_path / "run"), **settings)
    run_directory = vldac.train(config)
    output_directory = tmp_path / "merged"
    assert export_merged_model(run_directory, output_directory) < 1e-4

    policy = make_policy(config, make_prompt_builder(config))
    prompt = make_mixed_prompts()[1]
    base_output, _ = score_completions(policy, sample_completions(policy, [prompt]))
    policy.lora.load_state_dict(checkpoint.load_adapter(run_directory))
    (completion,) = sample_completions(policy, [prompt])

    merged_model = transformers.AutoModelForImageTextToText.from_pretrained(output_directory)
    merged_logprobs, _ = compute_stock_logprobs(merged_model, policy.processor, policy, completion)
    assert merged_logprobs.tolist() == pytest.approx(completion.logprobs, abs=1e-4)
    assert abs(merged_logprobs[0] - base_output.logprobs[0, 0]) > 1e-3
    assert not any("lora" in name for name in merged_model.state_dict())

    exported_processor = transformers.AutoProcessor.from_pretrained(output_directory)
    base_processor = transformers.AutoProcessor.from_pretrained(model)
    assert exported_processor.image_processor.to_dict() == base_processor.image_processor.to_dict()


def test_export_reports_the_rounding_error_and_overwrites_nothing(smolvlm, tmp_path, capsys):
    run_directory = vldac.train(make_tiny_config(smolvlm, out=str(tmp_path / "run"), lr=1e-5))
    output_directory = tmp_path / "merged"
    rounding_error = export_merged_model(run_directory, output_directory, "bfloat16")
    assert rounding_error > 0.1
    assert transformers.AutoModelForImageTextToText.from_pretrained(output_directory).dtype == torch.bfloat16

    with pytest.raises(UsageError, match="exists"):
        export_merged_model(run_directory, output_directory, "bfloat16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["merged", "run"]

    export.main([str(run_directory), str(tmp_path / "from_command"), "--dtype", "bfloat16"])
    assert f"adds noise {rounding_error:.0%} the size" in capsys.readouterr().out


def read_weights(model_directory):
    return transformers.AutoModelForImageTextToText.from_pretrained(model_directory).state_dict()


def test_export_merges_the_named_checkpoint_into_a_moved_base_model(smolvlm, tmp_path):
    original_model = shutil.copytree(smolvlm, tmp_path / "original")
    run_directory = vldac.train(make_tiny_config(str(original_model), out=str(tmp_path / "run")))
    moved_model = original_model.rename(tmp_path / "moved")
    # A zero adapter, so that its export equals the base model.
    zero_adapter = {name: torch.zeros_like(weight) for name, weight in checkpoint.load_adapter(run_directory).items()}
    best_directory = get_kept_adapter_directory(run_directory, "best")
    best_directory.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(zero_adapter, best_directory / ADAPTER_WEIGHTS_NAME, {"step": "1"})

    base_weights = read_weights(moved_model)
    for name, equals_base_model in {"best": True, "1": True, "last": False}.items():
        export.main([str(run_directory), str(tmp_path / name), "--checkpoint", name, "--model", str(moved_model)])
        weights = read_weights(tmp_path / name)
        assert all(torch.equal(weights[key], base_weights[key]) for key in base_weights) == equals_base_model
    for dtype in ("float16", "bfloat16"):
        export_merged_model(run_directory, tmp_path / dtype, dtype, model_name=str(moved_model))

    with pytest.raises(UsageError, match="--checkpoint is 999"):
        export_merged_model(run_directory, tmp_path / "refused", checkpoint="999")
    with pytest.raises(UsageError, match="has other weights"):
        export_merged_model(run_directory, tmp_path / "refused", model_name=str(tmp_path / "last"))
    assert not (tmp_path / "refused").exists()

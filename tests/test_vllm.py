"""The vLLM sampler on a real engine. `make test-vllm` runs these tests in their own virtual environment."""

import gc
import hashlib
import json
from dataclasses import replace

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
import transformers
from dialogue_helpers import sample_dialogues
from helpers import (
    ACTIONS,
    ROOT,
    SMOLVLM,
    make_image,
    make_mixed_prompts,
    make_openai_messages,
    make_perturbed_policy,
    make_prompt_builder,
    make_tiny_config,
    read_jsonl,
    sample_completions,
    score_completions,
    start_script,
    start_two_ranks,
    wait_for_success,
    write_settings_file,
)

import vldac
from vldac_lib import checkpoint, factories, vllm_sampler
from vldac_lib.errors import RunError, UsageError
from vldac_lib.grammar import Grammar
from vldac_lib.harnesses.server import send_request, serve_model
from vldac_lib.model.batch import pad_rows
from vldac_lib.prompts import Prompt, make_reply_format
from vldac_lib.samplers import TransformersSampler
from vldac_lib.vagen.config import DialogueConfig
from vldac_lib.vllm_sampler import VllmSampler, VllmUnavailableError

pytestmark = pytest.mark.vllm

HEAD_SIZE = 32
REPLY_FORMATS = ["action", "thoughts", "free"]


def make_vllm_config(model, **settings):
    return make_tiny_config(model, sampler="vllm", frames=4, temperature=0.7, **settings)


def make_sampler(config, policy=None):
    gc.collect()  # frees the engines of earlier tests
    return factories.make_sampler(config, policy or make_perturbed_policy(config), make_prompt_builder(config))


def generate_completions(sampler, prompts):
    """Wake the engine, load the adapter, sample with the generators of `sample_completions`, and sleep."""
    rngs = [np.random.default_rng([0, index]) for index in range(len(prompts))]
    with sampler:
        return sampler.generate(prompts, rngs)


def randomize_adapter(policy, std):
    for parameter in policy.lora.parameters():
        torch.nn.init.normal_(parameter, std=std)


@torch.no_grad()
def compute_max_logprob_gap(policy, completions):
    output, _ = score_completions(policy, completions)
    sampler_logprobs = pad_rows([completion.logprobs for completion in completions], policy.device)
    return float((output.logprobs - sampler_logprobs).abs().max())


def hash_base_weights(model):
    weights = [weight for name, weight in model.named_parameters() if "lora_" not in name]
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().numpy().tobytes())
    return len(weights), digest.hexdigest()


def assert_sampler_matches_trainer(config, sampler, reply):
    """Compare them after a large change of the adapter, a sleep and a wake, on frames that the engine has cached."""
    policy = sampler.policy
    # Replacing the format avoids starting an engine for each.
    policy.reply_format = make_reply_format(replace(config, reply=reply))
    policy.grammar = Grammar(policy.reply_format, policy.chat_template, policy.grammar.vocab_size, policy.device)
    prompts = make_mixed_prompts()
    stale_completions = generate_completions(sampler, prompts)
    randomize_adapter(policy, std=0.05)
    completions = generate_completions(sampler, prompts)
    assert compute_max_logprob_gap(policy, stale_completions) > 0.1
    assert compute_max_logprob_gap(policy, completions) < 1e-3

    output, _ = score_completions(policy, completions)
    sampler_entropies = pad_rows([completion.entropies for completion in completions], policy.device)
    torch.testing.assert_close(sampler_entropies, output.entropy, atol=1e-3, rtol=0)
    if reply != "free":
        assert all(policy.reply_format.parse_action(completion.text, ACTIONS) for completion in completions)
    if reply == "action":
        for actual, expected in zip(completions, sample_completions(policy, prompts), strict=True):
            assert actual.completion_ids == expected.completion_ids


def assert_gaps_are_rounding_errors(run_directory, update_count):
    logprob_gaps = [metrics["logprob_gap"] for metrics in read_jsonl(run_directory / "metrics.jsonl")]
    assert len(logprob_gaps) == update_count
    assert all(0 < gap < 1e-3 for gap in logprob_gaps)


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_vl",
        "qwen3_vl",
        pytest.param("smolvlm2", marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", marks=pytest.mark.slow),
        pytest.param("internvl", marks=pytest.mark.slow),
        pytest.param("glm", marks=pytest.mark.slow),
        pytest.param("llava", marks=pytest.mark.slow),
    ],
)
def test_the_engine_matches_the_trainer_after_the_adapter_changes(family, make_random_model):
    config = make_vllm_config(make_random_model(family, HEAD_SIZE))
    sampler = make_sampler(config)
    for reply in REPLY_FORMATS:
        assert_sampler_matches_trainer(config, sampler, reply)


@pytest.mark.parametrize("family", ["qwen2_vl", pytest.param("smolvlm2", marks=pytest.mark.slow)])
def test_the_engine_matches_the_trainer_throughout_a_dialogue(family, make_random_model):
    model = make_random_model(family, HEAD_SIZE)
    config = make_vllm_config(
        model, config_class=DialogueConfig, format="world-modelling", reply="thoughts", context="dialogue"
    )
    sampler = make_sampler(config)
    completions = []
    for dialogue in sample_dialogues(config, sampler, turn_count=6):
        completions += dialogue
    assert len(completions[-1].prompt.images) > config.frames
    assert compute_max_logprob_gap(sampler.policy, completions) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5"])  # the CPU engine runs recurrent layers only in bfloat16
def test_the_engine_passes_its_startup_check_in_bfloat16(family, make_random_model):
    sampler = make_sampler(make_vllm_config(make_random_model(family, HEAD_SIZE), dtype="bfloat16", reply="thoughts"))
    completions = generate_completions(sampler, make_mixed_prompts())
    assert 0 < compute_max_logprob_gap(sampler.policy, completions) < 0.5


@pytest.mark.slow
def test_gemma_is_rejected_because_the_cpu_engine_attends_to_images_causally(make_random_model):
    config = make_tiny_config(make_random_model("gemma3", HEAD_SIZE), sampler="vllm", frames=4)
    policy = make_perturbed_policy(config)
    with pytest.raises(UsageError, match="log-probabilities differ"):
        make_sampler(config, policy)

    policy.backend.has_bidirectional_images = False
    assert_sampler_matches_trainer(config, make_sampler(config, policy), "thoughts")


def test_the_engine_matches_the_trainer_with_pretrained_weights():
    config = make_vllm_config(SMOLVLM, image_size=64)
    sampler = make_sampler(config)
    for reply in REPLY_FORMATS:
        assert_sampler_matches_trainer(config, sampler, reply)


def test_repeated_adapter_loads_leak_no_memory_and_keep_the_base_weights(make_random_model):
    sampler = make_sampler(make_vllm_config(make_random_model("smolvlm", HEAD_SIZE), lora_rank=256))
    policy = sampler.policy
    trainer_hash = hash_base_weights(policy.model)
    engine_hashes = sampler.llm.apply_model(hash_base_weights)

    resident_bytes = []
    for _ in range(100):
        randomize_adapter(policy, std=0.01)
        completions = generate_completions(sampler, [make_mixed_prompts()[1]])
        assert compute_max_logprob_gap(policy, completions) < 1e-3
        resident_bytes.append(psutil.Process().memory_info().rss)

    assert hash_base_weights(policy.model) == trainer_hash
    assert sampler.llm.apply_model(hash_base_weights) == engine_hashes
    assert not sampler.llm.llm_engine.list_loras()
    adapter_bytes = sum(parameter.nbytes for parameter in policy.lora.parameters())
    growth_bytes = max(resident_bytes[80:]) - max(resident_bytes[:20])
    assert growth_bytes < 5 * adapter_bytes  # a leak would be 80 adapters


def test_chunked_prefill_matches_the_trainer_and_a_prompt_beyond_the_cache_is_rejected(make_random_model, monkeypatch):
    configure_engine = VllmSampler._configure_engine

    def configure_chunked_prefill(sampler):
        configure_engine(sampler)
        sampler._engine_options["max_num_batched_tokens"] = 16

    monkeypatch.setattr(VllmSampler, "_configure_engine", configure_chunked_prefill)
    monkeypatch.setattr(vllm_sampler, "MIN_CACHE_TOKENS", 512)
    monkeypatch.setattr(vllm_sampler, "CACHE_TOKENS_PER_ENV", 0)
    config = make_vllm_config(make_random_model("smolvlm", HEAD_SIZE))
    sampler = make_sampler(config)
    assert_sampler_matches_trainer(config, sampler, "thoughts")
    with pytest.raises(RunError, match="tokens of vLLM's cache"):
        generate_completions(sampler, [Prompt("Go.", text="x " * 400)])


def test_an_adapter_that_the_engine_ignores_fails_the_startup_check(make_random_model, monkeypatch, capsys):
    config = make_tiny_config(make_random_model("smolvlm", HEAD_SIZE), sampler="vllm")
    policy = make_perturbed_policy(config)
    expected_weights = checkpoint.copy_to_cpu(policy.lora.state_dict())
    save_pretrained = policy.lora.peft_model.save_pretrained

    def save_with_unknown_keys(directory, **options):
        save_pretrained(directory, **options)
        weights = {key.replace("text_model", "other"): weight for key, weight in policy.lora.state_dict().items()}
        safetensors.torch.save_file(weights, f"{directory}/adapter_model.safetensors")

    monkeypatch.setattr(policy.lora.peft_model, "save_pretrained", save_with_unknown_keys)
    with pytest.raises(UsageError, match="--sampler vllm cannot be used: under a test adapter"):
        make_sampler(config, policy)

    monkeypatch.setattr(factories, "is_vllm_available", lambda _: True)
    assert type(make_sampler(replace(config, sampler="auto"), policy)) is TransformersSampler
    assert "sampling with transformers, not vLLM: under a test adapter" in capsys.readouterr().err
    torch.testing.assert_close(policy.lora.state_dict(), expected_weights, rtol=0, atol=0)


def test_insufficient_memory_is_reported_with_both_sizes(smolvlm):
    policy = make_perturbed_policy(make_tiny_config(smolvlm))
    with pytest.raises(VllmUnavailableError, match=r"needs 4\.0 GiB beside the trainer, and 3\.0 are free"):
        vllm_sampler.compute_kv_cache_bytes(policy.model, requested_tokens=0, free_bytes=3 * 2**30)


def test_the_command_trains_the_pretrained_model(tmp_path):
    flags = ["--env", "miniworld", "--sampler", "vllm", "--config", "smoke", "--out", tmp_path]
    wait_for_success(start_script("vldac.py", *flags))
    assert_gaps_are_rounding_errors(tmp_path, update_count=3)
    assert all(weight.any() for weight in checkpoint.load_adapter(tmp_path).values())


@pytest.mark.slow
def test_two_ranks_train_with_an_engine_each_and_both_samplers_evaluate_alike(make_random_model, tmp_path):
    run_directory = tmp_path / "run"
    model = make_random_model("smolvlm", HEAD_SIZE)
    config = make_tiny_config(model, sampler="vllm", reply="thoughts", out=str(run_directory))
    wait_for_success(*start_two_ranks(1, ROOT / "vldac.py", "--config", write_settings_file(config, tmp_path)))
    assert_gaps_are_rounding_errors(run_directory, update_count=4)

    actual = wait_for_success(start_script("eval.py", run_directory, "--json", "--sampler", "vllm"))
    expected = wait_for_success(start_script("eval.py", run_directory, "--json", "--sampler", "transformers"))
    assert json.loads(actual) == json.loads(expected)


def compute_top_logprob(model_name, inputs):
    """Return the log-probability of the most likely next token under stock transformers."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_name)
    return model(**inputs).logits[0, -1].log_softmax(0).max().item()


@pytest.mark.slow
def test_vllm_serve_loads_the_export_and_matches_transformers(make_random_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    base_model = make_random_model("qwen2_vl", HEAD_SIZE)
    merged_model = str(tmp_path / "merged")
    run_directory = vldac.train(make_tiny_config(base_model, out=str(tmp_path / "run")))
    wait_for_success(start_script("export.py", run_directory, merged_model))

    image = make_image(0)
    messages = make_openai_messages(image)
    request = {"model": merged_model, "messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}
    with serve_model(merged_model, "float32", "vllm", tmp_path / "log") as port:
        _, response_body = send_request(port, "/v1/chat/completions", request)
    served_logprob = json.loads(response_body)["choices"][0]["logprobs"]["content"][0]["logprob"]

    processor = transformers.AutoProcessor.from_pretrained(merged_model)
    messages[0]["content"][0] = {"type": "image"}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=image, return_tensors="pt")
    merged_logprob = compute_top_logprob(merged_model, inputs)
    assert abs(served_logprob - merged_logprob) < 1e-3
    assert abs(compute_top_logprob(base_model, inputs) - merged_logprob) > 1e-3

"""What only a GPU can show, on random weights of the real shapes. It needs no network, model or simulator.

    PYTHONPATH=. python tests/gpu_checks.py [tests] [speed] [memory] [learning]

Without CUDA the same checks run at toy size. Prints one JSON object, and fails if a check does.
"""

import contextlib
import functools
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

import random_models
import torch
from helpers import ROOT, make_tiny_config, read_jsonl, resume_run, start_python, start_script, wait_for_success

import vldac
from vldac_lib.provenance import get_versions

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
NOISE_ENV = "toy_envs:Noise-v0"
SUBPROCESS_VARIABLES = os.environ | {"PYTHONPATH": str(ROOT), "TEST_DEVICE": DEVICE}

MIN_SPEEDUP = 20
MIN_STEPS_PER_SECOND = 10
MIN_SUCCESS_RATE = 0.9
MAX_BLIND_SUCCESS_RATE = 0.65
MEMORY_LIMIT_BYTES = {"paper": None, "gpu-24gb": 23 * 2**30}  # CUDA itself takes most of the last GiB

# The models of the presets


def make_qwen2_vl_7b():
    vision_settings = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584}
    return random_models.make_qwen(
        "Qwen2VL",
        128,
        vision_settings,
        patch=14,
        size=1000,
        hidden_size=3584,
        intermediate_size=18944,
        vocab_size=152064,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        initializer_range=0.02,
    )


def make_qwen3_vl_4b():
    vision_settings = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    }
    return random_models.make_qwen(
        "Qwen3VL",
        128,
        vision_settings,
        patch=16,
        size=1000,
        hidden_size=2560,
        intermediate_size=9728,
        vocab_size=151936,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=32768,
        initializer_range=0.02,
    )


FULL_SIZE_MODELS = {"paper": make_qwen2_vl_7b, "gpu-24gb": make_qwen3_vl_4b}
TOY_FAMILIES = {"paper": "qwen2_vl", "gpu-24gb": "qwen3_vl"}


@functools.cache
def save_preset_model(directory, preset):
    """Return the directory of a random model with the shape of the preset's model, or a toy one without a GPU."""
    if HAS_GPU:
        processor, model_config = FULL_SIZE_MODELS[preset]()
    else:
        processor, model_config = random_models.FAMILIES[TOY_FAMILIES[preset]](8)
    model_config.tie_word_embeddings = preset == "gpu-24gb"
    with torch.device(DEVICE):
        model_directory = random_models.save_model(directory / preset, processor, model_config, dtype=torch.bfloat16)
    release_gpu_memory()
    return model_directory


def release_gpu_memory():
    gc.collect()
    torch.cuda.empty_cache()


# The checks. Each takes a temporary directory, and returns a JSON object whose `passed` is None if it has no verdict.


def check_model_tests(directory):
    """Run the model tests, in float32 and bfloat16."""
    selection = "not pretrained and not name_alone" if HAS_GPU else "qwen2_vl and bfloat16"
    process = start_python("-m", "pytest", "-q", "model", "-k", selection, env=SUBPROCESS_VARIABLES)
    output, _ = process.communicate()
    print(output, file=sys.stderr)
    return {"passed": process.returncode == 0, "summary": output.splitlines()[-1]}


def meets_speed_target(bench_result):
    """Return whether the result of `bench.py --json` reaches both the relative and the absolute target."""
    has_speedup = bench_result["speedup_over_plain"] >= MIN_SPEEDUP
    has_throughput = bench_result["vldac"]["steps_per_second"] >= MIN_STEPS_PER_SECOND
    return has_speedup and has_throughput


def check_speed(directory):
    """Time the paper-shaped workload beside the plain loop. The target does not apply at toy size."""
    flags = ["--json", "--model", save_preset_model(directory, "paper"), "--env", NOISE_ENV]
    if HAS_GPU:
        flags += ["--num-envs", 32, "--updates", 3, "--plain-steps", 8]
    else:
        flags += ["--num-envs", 2, "--image-size", 16]
    bench_result = json.loads(wait_for_success(start_script("bench.py", *flags, env=SUBPROCESS_VARIABLES)))
    measurements = {key: bench_result[key] for key in ("speedup_over_plain", "vldac", "plain")}
    return {"passed": meets_speed_target(bench_result) if HAS_GPU else None, **measurements}


def check_memory(directory):
    """Run one update of each preset, with the longest replies and within its memory limit."""
    result = {"passed": True}
    for preset in MEMORY_LIMIT_BYTES:
        try:
            result[preset] = measure_preset_update(directory, preset)
        except torch.OutOfMemoryError:
            result["passed"] = False
            result[preset] = "out of memory"
        release_gpu_memory()
    return result


def measure_preset_update(directory, preset):
    run_directory = directory / f"memory-{preset}"
    flags = ["--config", preset, "--model", save_preset_model(directory, preset), "--out", run_directory]
    flags += ["--env", NOISE_ENV, "--frames", 4, "--sampler", "transformers"]
    flags += ["--warmup-updates", 0, "--rollout-steps", 2, "--total-steps", 1]
    if HAS_GPU:
        flags += ["--min-reply-tokens", 256]
        _, total_bytes = torch.cuda.mem_get_info()
        limit_bytes = MEMORY_LIMIT_BYTES[preset] or total_bytes
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes))
    else:
        flags += ["--max-reply-tokens", 8, "--num-envs", 2, "--image-size", 16]
    vldac.main([str(flag) for flag in flags])

    (metrics,) = read_jsonl(run_directory / "metrics.jsonl")
    measurements = {key: metrics[key] for key in ("logprob_gap", "mean_logprob_gap", "steps_per_second")}
    measurements["peak_gib"] = torch.cuda.max_memory_reserved() / 2**30 if HAS_GPU else None
    return measurements


def check_learning(directory):
    """Train a tiny model on a task that only the image decides, and resume its checkpoint on the CPU."""
    processor, model_config = random_models.FAMILIES["qwen2_vl"](8)
    run_directory = directory / "learning"
    config = make_tiny_config(
        random_models.save_model(directory / "tiny", processor, model_config),
        out=str(run_directory),
        device=DEVICE,
        dtype="bfloat16",
        sampler="transformers",
        num_envs=16,
        minibatch_size=32,
        total_steps=1600,
        kl_coef=0.005,
        clip=0.2,
        lr=3e-3,
    )
    vldac.train(config)
    resume_run(run_directory, "--device", "cpu", "--total-steps", 1728)

    success_rate = vldac.evaluate(run_directory, sampler="transformers")["success_rate"]
    blind_success_rate = vldac.evaluate(run_directory, sampler="transformers", blind=True)["success_rate"]
    passed = success_rate > MIN_SUCCESS_RATE and blind_success_rate < MAX_BLIND_SUCCESS_RATE
    return {"passed": passed, "success_rate": success_rate, "blind": blind_success_rate}


CHECKS = {"tests": check_model_tests, "speed": check_speed, "memory": check_memory, "learning": check_learning}


def main():
    check_names = sys.argv[1:] or list(CHECKS)
    if unknown_names := set(check_names) - set(CHECKS):
        sys.exit(f"error: no check is named {', '.join(sorted(unknown_names))}; choose from {', '.join(CHECKS)}.")

    results = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        for name in check_names:
            results[name] = CHECKS[name](Path(directory))
            print(name, results[name])
    device_name = torch.cuda.get_device_name() if HAS_GPU else "CPU, toy size"
    print(json.dumps({"device": device_name, "weights": "random", **results, "provenance": get_versions()}))
    if any(result["passed"] is False for result in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Functions that several test files share."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import yaml
from PIL import Image

import vldac
from vldac_lib import checkpoint
from vldac_lib.agent_loader import get_agent_loader
from vldac_lib.factories import make_policy
from vldac_lib.model import families
from vldac_lib.model.batch import TokenBatch
from vldac_lib.prompts import Prompt
from vldac_lib.resolve import resolve_config
from vldac_lib.run import Run
from vldac_lib.samplers import TransformersSampler

ROOT = Path(__file__).parents[1]
TESTS = Path(__file__).parent
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ACTIONS = ("left", "right", "go", "go north", "go north quickly")
TINY_SETTINGS = {
    "env": "toy_envs:Colors-v0",
    "dtype": "float32",
    "device": DEVICE,
    "image_size": 32,
    "workers": 1,
    "lora_rank": 4,
    "value_widths": (16,),
    "max_reply_tokens": 6,
    "temperature": 1.0,
    "reply": "action",
    "num_envs": 4,
    "rollout_steps": 4,
    "minibatch_size": 8,
    "warmup_updates": 1,
    "lr": 1e-2,
    "lr_decay_updates": 100,  # so that a run's budget does not change its updates
    "total_steps": 64,
    "eval_every": 0,
}
WHITENED = {"lora_init": "whitened", "lora_layers": (1,), "standardise_features": True, "entropy_coef": 0.01}


def get_real_data_directory(name):
    """Return public data that the repository may not hold, or skip the test. docs/code.md lists it."""
    directory = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not directory.is_dir():
        pytest.skip(f"the real {name} data is not in {directory}; set TEST_DATA")
    return directory


# Configs and policies


def make_tiny_config(model="", config_class=vldac.Config, **settings):
    """Return a resolved config without presets, with those of TINY_SETTINGS that `config_class` has."""
    defaults = {name: value for name, value in TINY_SETTINGS.items() if name in config_class.__dataclass_fields__}
    return resolve_config(config_class.without_presets(model=model, **defaults | settings))


def make_prompt_builder(config):
    return get_agent_loader(config.base_script).make_prompt_builder(config)


def make_tiny_policy(model, **settings):
    """Return a policy with new adapters, which is the base model."""
    config = make_tiny_config(model, **settings)
    return make_policy(config, make_prompt_builder(config))


def make_perturbed_policy(config, runtime=None):
    """Return a policy whose adapters have an effect. With new ones, many comparisons would hold trivially."""
    policy = make_policy(config, make_prompt_builder(config), runtime)
    for parameter in policy.lora.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return policy


def make_image(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def make_openai_messages(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Go"}]
    return [{"role": "user", "content": content}]


def make_mixed_prompts(actions=ACTIONS):
    """Return prompts with 0, 1, 4 and 1 images of several sizes, whose instructions start alike."""
    four_images = (make_image(1), make_image(2, 50, 20), make_image(3, 3, 40), make_image(1))
    return [
        Prompt("Walk to the red box.", (), "You see a wall.", actions),
        Prompt("Walk to the red box.", (make_image(0),), "", actions),
        Prompt("Walk to the red box, then back.", four_images, "It is dark.", actions),
        Prompt("Walk to the red box.", (make_image(4, 16, 16),), "", actions),
    ]


def sample_completions(policy, prompts, seed=0, greedy=False):
    rngs = [np.random.default_rng([seed, index]) for index in range(len(prompts))]
    return TransformersSampler(policy, greedy).generate(prompts, rngs)


def score_completions(policy, completions, adapter="default"):
    """Return the trainer's `PolicyOutput` for `completions`, and their loss mask."""
    batch = TokenBatch.from_completions(completions, policy.device)
    return policy.compute_logprobs(batch, adapter), batch.loss_mask


# The oracle: stock transformers and stock PEFT


def load_base_model(config):
    return families.load_model(config.model, config.dtype, config.device, config.image_size)


def load_stock_model(config, policy, directory):
    """Return the policy's weights as a stock PEFT model, and its processor."""
    policy.lora.peft_model.save_pretrained(directory)
    base_model, processor = load_base_model(config)
    return peft.PeftModel.from_pretrained(base_model, directory, is_trainable=True).eval(), processor


def compute_stock_logprobs(model, processor, policy, completion):
    """Return the sampled tokens' log-probabilities and the value features, from one stock pass over one sequence."""
    prompt = completion.source_prompt
    text = policy.chat_template.render_message(prompt.instruction, len(prompt.images), prompt.text)
    inputs = families.run_processor(processor, [text], [prompt.images]).to(DEVICE)
    assert inputs["input_ids"][0].tolist() == completion.prompt.input_ids.tolist()
    completion_ids = torch.tensor([completion.completion_ids], device=DEVICE)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], completion_ids], dim=1)
    del inputs["attention_mask"]
    for name in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(completion_ids)], dim=1)
    output = model(**inputs, output_hidden_states=True, use_cache=False)

    last_prompt_index = len(completion.prompt) - 1
    logprobs = []
    for index, allowed_tokens in zip(completion.sampled_indices, completion.allowed_tokens, strict=True):
        logits = output.logits[0, last_prompt_index + index] / policy.temperature
        logits = logits.masked_fill(~policy.grammar.get_mask(allowed_tokens), -torch.inf)
        logprobs.append(logits.log_softmax(0)[completion.completion_ids[index]])
    return torch.stack(logprobs), output.hidden_states[-1][0, last_prompt_index]


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


# Run directories


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_untimed_metrics(run_directory):
    lines = read_jsonl(run_directory / "metrics.jsonl")
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def count_logged_updates(run_directory):
    path = run_directory / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def write_settings_file(config, directory):
    path = directory / "settings.yaml"
    settings = {name: value for name, value in vars(config).items() if name not in ("config", "resume")}
    path.write_text(yaml.safe_dump(settings))
    return path


def train_until_interrupted(config, update_count, script=vldac):
    """Train as if Ctrl-C were pressed during the update after the first `update_count`."""
    log_update = Run.log_update

    def log_update_or_interrupt(run, *args, **kwargs):
        if run.update_count >= update_count:
            raise KeyboardInterrupt
        log_update(run, *args, **kwargs)

    with mock.patch.object(Run, "log_update", log_update_or_interrupt), pytest.raises(KeyboardInterrupt):
        script.train(config)
    return Path(config.resume or config.out)


def resume_run(run_directory, *flags, script=vldac):
    script.main(["--resume", str(run_directory), *map(str, flags)])


def assert_runs_are_identical(first_directory, second_directory):
    """Compare weights, optimizer state, collector state and logs, bit for bit."""
    first_state = checkpoint.load_checkpoint(first_directory)
    second_state = checkpoint.load_checkpoint(second_directory)
    for component, key in (("policy", "adapters"), ("policy", "value"), ("learner", "state")):
        torch.testing.assert_close(first_state[component][key], second_state[component][key], rtol=0, atol=0)
    assert first_state["collector"] == second_state["collector"]
    assert read_untimed_metrics(first_directory) == read_untimed_metrics(second_directory)
    assert read_jsonl(first_directory / "episodes.jsonl") == read_jsonl(second_directory / "episodes.jsonl")


# Subprocesses


def start_python(*args, cwd=TESTS, **options):
    """Start Python as a user would, by default in a directory that holds their own environments."""
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def start_script(name, *args, **options):
    return start_python(ROOT / name, *args, **options)


def start_two_ranks(node_count, *args):
    """Start two ranks, on one node or on two, and return each node's torchrun process."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
    torchrun += ["--nnodes", node_count, "--nproc-per-node", 2 // node_count]
    python_path = os.pathsep.join([str(ROOT), str(TESTS)])
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": python_path}
    return [start_python(*torchrun, "--node-rank", node, *args, env=variables) for node in range(node_count)]


def wait_for_success(*processes):
    """Return the standard output of `processes`, once all have exited with status 0."""
    outputs = [process.communicate(timeout=600) for process in processes]
    assert not any(process.returncode for process in processes), "".join(stderr for _, stderr in outputs)
    return "".join(stdout for stdout, _ in outputs)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate(timeout=1)
        time.sleep(0.001)

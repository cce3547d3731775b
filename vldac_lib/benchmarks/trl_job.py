"""TRL's side of `bench.py --trl`. It runs in a Python that has TRL.

python -m vldac_lib.benchmarks.trl_job SETTINGS_JSON TIMING_JSON
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl
from PIL import Image

from vldac_lib.benchmarks.trl_comparison import GROUP_SIZE
from vldac_lib.config import Config
from vldac_lib.env_factories import make_env_pool
from vldac_lib.model import families
from vldac_lib.prompts import make_default_prompt_builder

REWARD_MODULUS = 7  # as in the OneTurn environment, whose simulator this process does not import


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_end_times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step_end_times.append(time.perf_counter())


def compute_rewards(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
    return [len(messages[0]["content"]) % REWARD_MODULUS for messages in completions]


def make_dataset(config: Config, prompt_count: int) -> datasets.Dataset:
    """Return the first prompt and frame of `prompt_count` episodes of `config.env`."""
    prompt_builder = make_default_prompt_builder(config)
    rows = []
    with make_env_pool(Config.without_presets(env=config.env, num_envs=1)) as env_pool:
        for seed in range(prompt_count):
            observation = env_pool.reset({0: seed})[0]
            assert observation
            prompt = prompt_builder.build_first_prompt(config.env, observation)
            content = [{"type": "text", "text": prompt.instruction}, {"type": "image"}]
            rows.append({"prompt": [{"role": "user", "content": content}], "image": Image.fromarray(prompt.images[0])})
    return datasets.Dataset.from_list(rows)


def make_lora_config(config: Config, model: Any) -> peft.LoraConfig:
    """Adapt every projection of the language model, and none of the vision tower."""
    decoder_modules = set(model.get_decoder().layers.modules())
    target_paths = []
    for path, module in model.named_modules():
        if module in decoder_modules and type(module).__name__ == "Linear":
            target_paths.append(path)
    return peft.LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=target_paths)


def time_grpo_trainer(config: Config, output_directory: Path) -> dict[str, Any]:
    """Train for `config.total_steps` replies in batches of `config.num_envs`, and time all batches but the first."""
    assert config.total_steps, "the config is not resolved"
    batch_count = config.total_steps // config.num_envs
    model, processor = families.load_model(config.model, config.dtype, config.device, config.image_size)
    dataset = make_dataset(config, batch_count * config.num_envs // GROUP_SIZE)
    grpo_config = trl.GRPOConfig(
        output_dir=str(output_directory),
        max_steps=batch_count,
        per_device_train_batch_size=config.num_envs,
        num_generations=GROUP_SIZE,
        max_completion_length=config.max_reply_tokens,
        generation_kwargs={
            "min_new_tokens": config.min_reply_tokens,
            "suppress_tokens": list(processor.tokenizer.added_tokens_decoder),
        },
        beta=config.kl_coef,
        bf16=config.dtype == "bfloat16",
        use_cpu=model.device.type == "cpu",
        gradient_checkpointing=config.gradient_checkpointing,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer()
    trainer = trl.GRPOTrainer(
        model,
        compute_rewards,
        grpo_config,
        dataset,
        processing_class=processor,
        peft_config=make_lora_config(config, model),
        callbacks=[timer],
    )
    trainer.train()

    step_count = (batch_count - 1) * config.num_envs
    seconds = timer.step_end_times[-1] - timer.step_end_times[0]
    return {
        "steps": step_count,
        "seconds": seconds,
        "steps_per_second": step_count / seconds,
        "version": trl.__version__,
    }


def main() -> None:
    settings_path = Path(sys.argv[1])
    timing_path = Path(sys.argv[2])
    config = Config.without_presets(**json.loads(settings_path.read_text()))
    timing_path.write_text(json.dumps(time_grpo_trainer(config, timing_path.parent)))


if __name__ == "__main__":
    main()

"""Time and memory per turn of a growing dialogue, in sampling and in an update. Each length runs in its own process.

python results/measure_turns.py 5 50
"""

import json
import resource
import subprocess
import sys
import time
from functools import partial

import psutil

import vldac_lib as lib
from vldac_lib.commands import vagen
from vldac_lib.samplers import TransformersSampler

ENV_COUNT = 2
FLAGS = (
    f"--config cpu --env miniworld-fourrooms --image-size 64 --num-envs {ENV_COUNT} --context dialogue "
    "--context-tokens 8000 --max-reply-tokens 12 --min-reply-tokens 12 --lora-init random"
)


def measure_dialogue(turn_count: int) -> dict[str, float]:
    config = lib.parse_config(vagen.Config, [*FLAGS.split(), "--max-episode-steps", str(turn_count)])
    prompt_builder = vagen.make_prompt_builder(config)
    with lib.make_env_pool(config, include_state=True) as env_pool:
        policy = lib.make_policy(config, prompt_builder)
        learner = lib.make_learner(config, policy)
        sampler = TransformersSampler(policy, cache_dialogues=True)
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), prompt_builder)
        token_counts = []  # of each pass through the decoder
        final_norm = policy.model.get_decoder().norm
        final_norm.register_forward_hook(lambda module, inputs, output: token_counts.append(output.shape[1]))

        initial_bytes = psutil.Process().memory_info().rss
        sampling_start_time = time.process_time()
        with sampler:
            rollout = collector.collect_groups(group_size=1, min_steps=config.num_envs * config.rollout_steps)
        sampling_seconds = time.process_time() - sampling_start_time
        sampling_token_count = sum(token_counts)

        # prepare_batch also rescores a fixed number of turns to check the sampler. That cost is subtracted.
        token_counts.clear()
        check_start_time = time.process_time()
        learner.prepare_batch(rollout.completions, with_reference=False)
        check_seconds = time.process_time() - check_start_time
        check_token_count = sum(token_counts)

        token_counts.clear()
        update_start_time = time.process_time()
        rewards = [vagen.compute_reward(transition, bonuses={}) for transition in rollout.transitions]
        batch = learner.prepare_batch(rollout.completions, with_reference=True, with_ref_hidden_states=True)
        batch = vagen.add_advantages(config, policy, rollout, batch, rewards)
        learner.update(batch, partial(vagen.compute_loss, config, policy), update_index=0)
        update_seconds = time.process_time() - update_start_time

    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    totals = {
        "sampling_seconds": sampling_seconds,
        "update_seconds": update_seconds - check_seconds,
        "sampling_tokens": sampling_token_count,
        "update_tokens": sum(token_counts) - check_token_count,
        "peak_mib": (peak_bytes - initial_bytes) / 2**20,
    }
    step_count = len(rollout.completions)
    result = {"turns": step_count / ENV_COUNT, "dialogue_tokens": rollout.completions[-1].token_count}
    for name, total in totals.items():
        result[f"{name}_per_turn"] = total / step_count
    return result


def main() -> None:
    turn_counts = sys.argv[1:]
    if len(turn_counts) == 1:
        print(json.dumps(measure_dialogue(int(turn_counts[0]))))
        return
    results = []
    for turn_count in turn_counts:
        output = subprocess.check_output([sys.executable, __file__, turn_count], text=True)
        results.append(json.loads(output.splitlines()[-1]))
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

"""The time of one of Dwell's imagined steps against that of a real one."""

import contextlib
import sys
import time
from typing import Any

import torch

from vldac_lib.cli import parse_config
from vldac_lib.commands import dwell
from vldac_lib.dwell.actions import get_fixed_actions
from vldac_lib.dwell.agent import DwellAgent
from vldac_lib.env_factories import make_collector, make_env_pool


@torch.no_grad()
def time_dwell_steps(flags: list[str]) -> dict[str, Any]:
    """Return the milliseconds per real and per imagined step, at the same batch size, for dwell.py's `flags`.

    A real step runs the simulator, the vision tower and the teacher on any new tiles, the posterior and the policy.
    An imagined step runs the policy, the prior and the outcome head.
    """
    with contextlib.redirect_stdout(sys.stderr):
        config = parse_config(dwell.Config, flags)
    prompt_builder = dwell.make_prompt_builder(config)
    with make_env_pool(config) as env_pool:
        model = dwell.make_model(config, get_fixed_actions(env_pool), env_pool.runtime)
        agent = DwellAgent(model, prompt_builder.reply_format)
        collector = make_collector(config, env_pool, agent, prompt_builder)
        collector.collect_steps(config.rollout_steps)  # a warm-up, which also caches most tiles of a board

        initial_step_count = collector.step_count
        initial_image_count = model.prompt_encoder.encoded_image_count
        start_time = time.perf_counter()
        rollout = collector.collect_steps(config.rollout_steps)
        real_seconds = time.perf_counter() - start_time
        real_step_count = collector.step_count - initial_step_count
        image_count = model.prompt_encoder.encoded_image_count - initial_image_count

    states = torch.stack(list(agent.posterior_states.values()))
    tasks = [rollout.transitions[0].observation.task] * len(states)
    start_time = time.perf_counter()
    for _ in range(config.rollout_steps):
        states = model.imagine_step(states, tasks).next_states
    states.sum().item()  # waits for the device
    imagined_seconds = time.perf_counter() - start_time
    imagined_step_count = config.rollout_steps * len(states)
    return {
        "env": config.env,
        "model": config.model,
        "slots": model.slot_count,
        "real_ms": 1000 * real_seconds / real_step_count,
        "imagined_ms": 1000 * imagined_seconds / imagined_step_count,
        "images_encoded_a_step": image_count / real_step_count,
    }

"""Tiny world models and replay episodes, which the Dwell tests share."""

import torch
import transformers
from helpers import make_image

from vldac_lib.commands import dwell
from vldac_lib.dwell.actions import NO_ACTION
from vldac_lib.dwell.replay import ReplayStep
from vldac_lib.envs import StepResult
from vldac_lib.runtime import Runtime

ACTIONS = ("left", "right")
TEACHER_SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
TEACHER_CONFIGS = {
    "dinov2": transformers.Dinov2Config(**TEACHER_SIZES),
    "vjepa2": transformers.VJEPA2Config(**TEACHER_SIZES, crop_size=32, pred_hidden_size=12, pred_num_attention_heads=2),
}
SHORT_RUN_SETTINGS = {
    "env": "toy_envs:LongColors-v0",
    "grid": 2,
    "teacher_size": 16,
    "prefill_steps": 40,
    "total_steps": 120,
    "fit_updates": 2,
    "fit_steps": 2,
    "world_batch": 4,
    "world_lr": 1e-2,
    "refresh_lr": 1e-3,
    "directions": 8,
    "starts": 4,
    "horizon": 2,
    "gate_states": 8,
    "check_every": 1,
}


def make_untrained_model(config):
    return dwell.make_model(config, ACTIONS, Runtime())


def make_perturbed_model(config):
    """Return a model without zero weights. With new adapters and heads, many comparisons would hold trivially."""
    model = make_untrained_model(config)
    for parameter in model.get_world_model_parameters() + model.get_actor_parameters() + model.get_critic_parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    model.extend_reward_range([0.0, 1.0])
    return model


def encode_observation(model, image_seed, task="Go.", text=""):
    (observation,) = model.feature_cache.encode_observations([StepResult(task, ACTIONS, make_image(image_seed), text)])
    return observation


def make_episode(model, image_seeds):
    """Return a replay episode with alternating actions, which terminates with a reward of 1."""
    steps = []
    for index, image_seed in enumerate(image_seeds):
        action = NO_ACTION if index == 0 else index % 2
        is_last = index == len(image_seeds) - 1
        steps.append(ReplayStep(encode_observation(model, image_seed), action, float(is_last), is_last))
    return steps


def make_random_states(model, count):
    return torch.randn(count, model.slot_count, model.hidden_size, device=model.device)

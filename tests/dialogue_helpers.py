"""Multi-turn prompts without an environment, for the tests of dialogues and of samplers."""

from types import SimpleNamespace

import numpy as np
from helpers import ACTIONS, make_image, make_prompt_builder

from vldac_lib.envs import StepResult

DIALOGUE_COUNT = 3


def sample_dialogues(config, sampler, turn_count):
    """Return the completions of three dialogues, each starting one turn after the last. The second has no images.

    `config` is a resolved `DialogueConfig` with context="dialogue".
    """
    prompt_builder = make_prompt_builder(config)
    dialogues = [[] for _ in range(DIALOGUE_COUNT)]
    with sampler:
        for batch_index in range(turn_count + DIALOGUE_COUNT - 1):
            active_indices = [index for index in range(DIALOGUE_COUNT) if 0 <= batch_index - index < turn_count]
            prompts = []
            for index in active_indices:
                observation = _make_observation(index, batch_index)
                prompts.append(_build_prompt(prompt_builder, config.env_names[0], observation, dialogues[index]))
            rngs = [np.random.default_rng([batch_index, index]) for index in active_indices]
            for index, completion in zip(active_indices, sampler.generate(prompts, rngs), strict=True):
                dialogues[index].append(completion)
    return dialogues


def _make_observation(dialogue_index, batch_index):
    image = None
    if dialogue_index != 1:
        image = make_image(10 * dialogue_index + batch_index, height=20 + 9 * dialogue_index)
    parity = batch_index % 2
    return StepResult("Walk to the red box.", ACTIONS[parity:], image, "A wall." * (dialogue_index + parity))


def _build_prompt(prompt_builder, env_name, observation, earlier_completions):
    if not earlier_completions:
        return prompt_builder.build_first_prompt(env_name, observation)
    completion = earlier_completions[-1]
    last_step = SimpleNamespace(prompt=completion.source_prompt, reply=completion.text, action="go")
    return prompt_builder.build_next_prompt(env_name, observation, [last_step], completion)

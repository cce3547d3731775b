"""`rank_gradient.py MODEL OUTPUT_DIRECTORY`: each rank saves the gradients from its shard of one fixed batch."""

import sys
from functools import partial

import torch
from helpers import make_mixed_prompts, make_perturbed_policy, make_tiny_config, sample_completions

import vldac
import vldac_lib as lib
from vldac_lib.distributed import ProcessGroup
from vldac_lib.runtime import Runtime

REWARDS = [1.0, 0.0, 3.0, -1.0, 0.5, 0.0, 2.0, 7.0]
SHARDS = {1: [range(8)], 2: [range(3), range(3, 8)]}  # each rank's step indices, by world size
MINIBATCHES = [range(8), range(4, 7)]  # two ranks share the first unevenly, and rank 0 has no step of the second


def make_rollout(policy, step_indices):
    """Return these steps of a fixed rollout, in which every episode is cut off after one step."""
    prompts = make_mixed_prompts() * 2
    completions = sample_completions(policy, prompts)
    assert len({len(completion.sampled_indices) for completion in completions}) > 3
    observation = lib.StepResult(task="", actions=None, image=None, text="")
    transitions = []
    for index in step_indices:
        transition = lib.Transition(
            env_index=index,
            episode_index=index,
            step_index=0,
            observation=observation,
            prompt=prompts[index],
            reply=completions[index].text,
            action="left",
            reward=REWARDS[index],
            penalty=0.0,
            next_observation=observation,
            done=False,
        )
        transitions.append(transition)
    return lib.Rollout(
        transitions=tuple(transitions),
        completions=tuple(completions[index] for index in step_indices),
        next_prompts=tuple(prompts[index - 1] for index in step_indices),
    )


def compute_minibatch_gradients(model, process_group):
    """Return the flattened gradient of each of MINIBATCHES, through the training script's own functions."""
    config = make_tiny_config(
        model, reply="thoughts", max_reply_tokens=60, temperature=3.0, standardise_features=True, micro_batch_tokens=200
    )
    policy = make_perturbed_policy(config, Runtime(process_group))
    torch.nn.init.normal_(policy.value_head.mlp[-1].weight)
    learner = lib.make_learner(config, policy)
    shard = SHARDS[process_group.world_size][process_group.rank]
    rollout = make_rollout(policy, shard)
    batch = learner.prepare_batch(rollout.completions, with_reference=True)
    policy.value_head.update_input_statistics(batch.value_features, process_group)
    batch = vldac.add_advantages(config, policy, rollout, batch)

    gradients = []
    for minibatch in MINIBATCHES:
        local_indices = [local_index for local_index, step_index in enumerate(shard) if step_index in minibatch]
        learner.compute_gradients(batch[local_indices], partial(vldac.compute_loss, config, policy))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learner.parameters]))
    return gradients


def main():
    model, output_directory = sys.argv[1:]
    process_group = ProcessGroup.join()
    gradients = compute_minibatch_gradients(model, process_group)
    torch.save(gradients, f"{output_directory}/gradients-{process_group.rank}.pt")


if __name__ == "__main__":
    main()

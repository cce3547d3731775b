"""What each pass of the world model depends on, and which parameters each loss trains."""

from dataclasses import replace

import pytest
import random_models
import torch
import transformers
from dwell_helpers import (
    encode_observation,
    make_episode,
    make_perturbed_model,
    make_random_states,
    make_untrained_model,
)

from vldac_lib import checkpoint
from vldac_lib.commands import dwell
from vldac_lib.dwell import DwellAgent, ReplayBuffer, SequenceSampler
from vldac_lib.dwell.backbone import POLICY_ADAPTER, WORLD_MODEL_ADAPTER
from vldac_lib.env_factories import make_collector, make_env_pool
from vldac_lib.env_pool import EnvPool
from vldac_lib.errors import UsageError
from vldac_lib.model.lora import REFERENCE_ADAPTER


def test_the_prior_does_not_depend_on_the_next_frame(config):
    config = replace(config, window=3)
    model = make_perturbed_model(config)
    first = SequenceSampler(model, [make_episode(model, [0, 1, 2])], 1)
    second = SequenceSampler(model, [make_episode(model, [0, 1, 3])], 1)
    for sampler in (first, second):
        dwell.compute_world_model_loss(config, model, sampler, lookahead=1)
    assert torch.equal(first.prior_states, second.prior_states)
    assert not torch.allclose(first.posterior_states, second.posterior_states, atol=0.01)


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_each_loss_trains_only_its_own_parameters(config, gradient_checkpointing):
    config = replace(config, gradient_checkpointing=gradient_checkpointing)
    model = make_perturbed_model(config)
    world_model_parameters = set(model.get_world_model_parameters())
    actor_parameters = set(model.get_actor_parameters())
    critic_parameters = set(model.get_critic_parameters())
    all_parameters = [*world_model_parameters, *actor_parameters, *critic_parameters]
    assert set(model.lora.parameters(WORLD_MODEL_ADAPTER)).isdisjoint(model.lora.parameters(POLICY_ADAPTER))
    sampler = SequenceSampler(model, [make_episode(model, [0, 1, 2])], 2)

    def find_trained_parameters(loss, other_adapter):
        # A pass with another adapter must not affect the backward pass, which may recompute layers.
        model.backbone.forward(["Go."], torch.ones_like(sampler.posterior_states[:1]), other_adapter, 1)
        gradients = torch.autograd.grad(loss, all_parameters, materialize_grads=True)
        return {parameter for parameter, gradient in zip(all_parameters, gradients, strict=True) if gradient.any()}

    loss, _ = dwell.compute_world_model_loss(config, model, sampler, lookahead=2)
    assert find_trained_parameters(loss, POLICY_ADAPTER) == world_model_parameters

    imagined_batch = dwell.imagine_batch(config, model, *sampler.sample_states(4))
    loss, _ = dwell.compute_agent_loss(config, model, imagined_batch, [0, 1, 2])
    assert find_trained_parameters(loss, WORLD_MODEL_ADAPTER) == actor_parameters | critic_parameters

    loss, _ = dwell.compute_agent_loss(config, model, dwell.sample_real_batch(config, model, sampler), [0])
    assert find_trained_parameters(loss, WORLD_MODEL_ADAPTER) == critic_parameters

    unfrozen_parameters = {parameter for parameter in model.backbone.model.parameters() if parameter.requires_grad}
    assert unfrozen_parameters <= world_model_parameters | actor_parameters


def test_imagination_runs_no_simulator_and_no_image_encoder(config, tmp_path, monkeypatch):
    model = make_perturbed_model(config)
    replay = ReplayBuffer(model, tmp_path)
    prompt_builder = dwell.make_prompt_builder(config)
    with make_env_pool(config) as env_pool:
        collector = make_collector(config, env_pool, DwellAgent(model, prompt_builder.reply_format), prompt_builder)
        replay.add_episodes(collector.collect_groups(group_size=1, min_steps=16).finished_episodes)
    for method_name in ("reset", "step"):
        monkeypatch.setattr(EnvPool, method_name, lambda *_: pytest.fail("the simulator ran"))
    for encoder in (model.backbone.model.model.vision_model, model.feature_cache.teacher.model):
        encoder.register_forward_pre_hook(lambda *_: pytest.fail("an image encoder ran"))
    start_states, tasks = SequenceSampler(model, replay.training_episodes, 4).sample_states(4)
    model.feature_cache = None  # nor does it read cached features
    old_adapter = checkpoint.copy_to_cpu(model.lora.state_dict())

    batch = dwell.imagine_batch(config, model, start_states, tasks)
    assert dwell.update_agent(config, model, dwell.make_agent_optimizer(config, model), batch)
    for key, weight in model.lora.state_dict().items():
        assert not torch.equal(weight.cpu(), old_adapter[key])


def test_the_backbone_matches_the_stock_decoder_with_causal_text_and_bidirectional_slots(config):
    model = make_perturbed_model(config)
    stock_model = transformers.AutoModelForImageTextToText.from_pretrained(config.model).to(model.device)
    texts = ["Walk to the red box.", "Walk to the wall, then back.", "Walk to the"]
    tokens = make_random_states(model, len(texts))
    outputs = model.backbone.forward(texts, tokens, REFERENCE_ADAPTER, model.slot_count)

    for text, row_tokens, actual in zip(texts, tokens, outputs, strict=True):
        text_ids = torch.tensor(model.prompt_encoder.chat_template.encode_untemplated(text), device=model.device)
        embeddings = torch.cat([stock_model.get_input_embeddings()(text_ids), row_tokens])
        mask = torch.ones(len(embeddings), len(embeddings), dtype=torch.bool, device=model.device).tril()
        mask[-model.slot_count :] = True
        stock_output = stock_model.get_decoder()(inputs_embeds=embeddings[None], attention_mask=mask[None, None])
        expected = stock_output.last_hidden_state[0, -model.slot_count :]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", sorted(set(random_models.FAMILIES) - {"lfm2_vl", "llava_next"}))
def test_every_family_conditions_on_task_text_and_frame_but_not_on_the_batch(config, make_random_model, family):
    model = make_perturbed_model(replace(config, model=make_random_model(family)))
    observations = [
        encode_observation(model, 0),
        encode_observation(model, 0, task="Go back again."),
        encode_observation(model, 0, text="Dark."),
        encode_observation(model, 1),
    ]
    states = make_random_states(model, 1).expand(4, -1, -1)
    actions = torch.ones(4, dtype=torch.long, device=model.device)

    batched = model.compute_posterior(states, actions, observations)
    unbatched = [model.compute_posterior(states[:1], actions[:1], [observation]) for observation in observations]
    torch.testing.assert_close(batched, torch.cat(unbatched), atol=1e-4, rtol=1e-4)
    for posterior in batched[1:]:
        assert (posterior - batched[0]).abs().max() > 1e-3
    logprobs = model.compute_action_logprobs(states[:2], ["Go.", "Go back again."])
    assert ((logprobs[0] - logprobs[1]).abs() > 1e-6).all()

    sampler = SequenceSampler(model, [make_episode(model, [0, 1])], 2)
    loss, _ = dwell.compute_world_model_loss(config, model, sampler, lookahead=2)
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.lora.parameters(WORLD_MODEL_ADAPTER))


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3_vl"])
def test_only_the_named_layers_are_kept(config, make_random_model, family):
    def load_layers(layer_indices):
        model = make_untrained_model(replace(config, model=make_random_model(family), layers=layer_indices))
        return model.backbone.model.get_decoder().layers

    all_layers = load_layers(())
    (kept_layer,) = load_layers((1,))
    assert torch.equal(kept_layer.mlp.up_proj.weight, all_layers[1].mlp.up_proj.weight)
    with pytest.raises(UsageError, match="--layers must"):
        load_layers((9,))

"""Batch preparation and optimizer steps: minibatches, micro-batches, ranks, and the checks that stop a run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vldac_lib.errors import RunError, UsageError
from vldac_lib.logprob_gap import LogprobGapLimit
from vldac_lib.model.batch import Completion, TokenBatch, pad_rows
from vldac_lib.model.lora import REFERENCE_ADAPTER
from vldac_lib.model.policy import Policy
from vldac_lib.optimizer import CosineSchedule, clip_gradients, make_adam, set_learning_rates

GAP_CHECK_COMPLETIONS = 4

# Maps a micro-batch to each step's loss, [steps], and to metrics, [steps] each.
LossFn = Callable[[TokenBatch], tuple[Tensor, dict[str, Tensor]]]


class Learner:
    """Trains the adapter and the value head of `policy`. The arguments are those of `Config`, and:

    Args:
        lr_schedule: Gives the factor on all learning rates.
        gap_limit: Stops the run if the sampler's log-probabilities differ too much from the trainer's.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        lr: float,
        value_lr: float,
        lr_schedule: CosineSchedule,
        max_grad_norm: float,
        epochs: int,
        minibatch_size: int,
        micro_batch_tokens: int,
        gap_limit: LogprobGapLimit,
        seed: int,
    ) -> None:
        self.policy = policy
        self.process_group = policy.runtime.process_group
        self.profiler = policy.runtime.profiler
        self.optimizer = make_adam(policy.lora.parameters(), policy.value_head.parameters())
        self.base_learning_rates = [lr, value_lr]
        self.lr_schedule = lr_schedule
        self.max_grad_norm = max_grad_norm
        self.epochs = epochs
        self.minibatch_size = minibatch_size
        self.micro_batch_tokens = micro_batch_tokens
        self.gap_limit = gap_limit
        self.seed = seed
        self.trained_step_count = 0  # over all ranks and updates

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def add_parameters(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        """Also train `parameters`, such as those of an auxiliary head. Pass their module to `iterate_updates` too."""
        self.optimizer.add_param_group({"params": list(parameters)})
        self.base_learning_rates.append(lr)
        self._check_parameters()

    @torch.no_grad()
    def prepare_batch(
        self, completions: Sequence[Completion], with_reference: bool, with_ref_hidden_states: bool = False
    ) -> TokenBatch:
        """Return the tensors that a loss needs, and raise `RunError` if the sampler disagrees with the trainer.

        Args:
            with_reference: Compute `ref_logprobs`.
            with_ref_hidden_states: With it, also add the column `ref_hidden_states`: for each completion, the state
                before each sampled token, [tokens, hidden_size], or at the last prompt token if none was sampled.
        """
        batch = TokenBatch.from_completions(completions, self.policy.device)
        sampler_logprobs = pad_rows([completion.logprobs for completion in completions], self.policy.device)
        batch = batch.with_columns(sampler_logprobs=sampler_logprobs, ref_logprobs=None)

        features = [completion.value_features for completion in completions if completion.value_features is not None]
        if features:  # the trainer's own model sampled, so a few completions suffice for the check
            stride = math.ceil(len(batch) / GAP_CHECK_COMPLETIONS)
            rescored_batch = self._rescore(batch[range(0, len(batch), stride)])
            batch = batch.with_columns(old_logprobs=sampler_logprobs, value_features=torch.stack(features))
        else:
            batch = rescored_batch = self._rescore(batch)
        batch = replace(batch, metrics=self._check_logprob_gap(rescored_batch))
        return self._add_reference(batch, with_ref_hidden_states) if with_reference else batch

    @torch.no_grad()
    def prepare_supervised_batch(self, completions: Sequence[Completion]) -> TokenBatch:
        """Return a batch of completions that were not sampled. It has only `loss_mask`."""
        batch = TokenBatch.from_completions(completions, self.policy.device)
        if self.epochs == 1:
            return batch
        frozen_hidden_states: list[Tensor | None] = []
        with self.profiler.measure("update"):
            for micro_batch in self._split_micro_batches(batch):
                sequences = [completion.sequence for completion in micro_batch.completions]
                frozen_hidden_states += self.policy.backend.compute_frozen_hidden_states(sequences)
        return batch.with_columns(frozen_hidden_states=frozen_hidden_states)

    def update(self, batch: TokenBatch, loss_fn: LossFn, update_index: int) -> dict[str, float]:
        """Run all epochs on `batch`. Return the metrics of `loss_fn`, averaged over the steps of all epochs."""
        self._check_parameters()
        multiplier = self.lr_schedule.get_lr_multiplier(update_index, self.trained_step_count)
        learning_rates = [base_learning_rate * multiplier for base_learning_rate in self.base_learning_rates]
        set_learning_rates(self.optimizer, learning_rates)

        with self.profiler.measure("update"):
            step_count = sum(self.process_group.all_gather(len(batch)))
            metric_sums: Counter[str] = Counter()
            for step_indices in self._sample_minibatches(batch, step_count, update_index):
                metric_sums.update(self.compute_gradients(batch[step_indices], loss_fn))
                grad_norm = clip_gradients(self.parameters, self.max_grad_norm)
                metric_sums.update({"grad_norm": grad_norm * len(step_indices)})
                self.optimizer.step()
            self.optimizer.zero_grad()
            sums_by_rank = self.process_group.all_gather(metric_sums)
        self.trained_step_count += step_count

        metrics = {name: sum(sums[name] for sums in sums_by_rank) / (self.epochs * step_count) for name in metric_sums}
        return metrics | {"lr": learning_rates[0]}

    def compute_gradients(self, minibatch: TokenBatch, loss_fn: LossFn) -> Counter[str]:
        """Set the gradients to those of the mean loss over all ranks' `minibatch`. Return this rank's metric sums."""
        self.optimizer.zero_grad()
        step_count = sum(self.process_group.all_gather(len(minibatch)))
        metric_sums: Counter[str] = Counter()
        for micro_batch in self._split_micro_batches(minibatch):
            losses, metrics = loss_fn(micro_batch)
            sums = {name: float(values.detach().sum()) for name, values in metrics.items()}
            _check_losses(losses, sums, len(micro_batch))
            (losses.sum() / step_count).backward()
            metric_sums.update(sums)
        self.process_group.sum_gradients(self.parameters)
        return metric_sums

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() | {"trained_steps": self.trained_step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
        self.trained_step_count = state.get("trained_steps", 0)  # a checkpoint without it has lr_decay_updates

    def _check_parameters(self) -> None:
        """Refuse to train base weights: frames and lower layers are cached, and checkpoints hold only adapters."""
        optimized_parameters = set(self.parameters)
        lora_parameters = set(self.policy.lora.parameters())
        for name, parameter in self.policy.model.named_parameters():
            if parameter not in lora_parameters and (parameter.requires_grad or parameter in optimized_parameters):
                raise UsageError(
                    f"{name} is in the optimizer or requires a gradient, but the base model is frozen: it would get "
                    "no gradient and would not be saved. Only the language model's adapters can be trained."
                )
        if len(self.optimizer.param_groups) != len(self.base_learning_rates):
            raise UsageError("a parameter group was added to the optimizer directly; use Learner.add_parameters.")

    def _rescore(self, batch: TokenBatch) -> TokenBatch:
        """Return `batch` with the log-probabilities and by-products of a whole forward pass of the trainer."""
        logprobs = []
        value_features = []
        frozen_hidden_states: list[Tensor | None] = []
        for micro_batch in self._split_micro_batches(batch.with_columns(frozen_hidden_states=[None] * len(batch))):
            output = self.policy.compute_logprobs(micro_batch)
            logprobs.append(output.logprobs)
            value_features.append(output.value_features)
            frozen_pieces = output.forward_output.frozen_pieces
            for index in range(len(micro_batch)):
                frozen_hidden_states.append(torch.cat(list(frozen_pieces[index])) if frozen_pieces else None)
        return batch.with_columns(
            old_logprobs=torch.cat(logprobs),
            value_features=torch.cat(value_features),
            frozen_hidden_states=frozen_hidden_states,
        )

    def _check_logprob_gap(self, rescored_batch: TokenBatch) -> dict[str, float]:
        differences = (rescored_batch.old_logprobs - rescored_batch.sampler_logprobs)[rescored_batch.loss_mask]
        gaps = self.process_group.concatenate(differences).abs()
        if len(gaps) == 0:
            gaps = gaps.new_zeros(1)
        if violation := self.gap_limit.describe_violation(gaps):
            raise RunError(
                f"the sampler's and the trainer's {violation}, so PPO would train another policy than it sampled. "
                "If rounding explains it, use --dtype float32 or raise --max-logprob-gap."
            )
        return {"logprob_gap": float(gaps.max()), "mean_logprob_gap": float(gaps.mean())}

    def _add_reference(self, batch: TokenBatch, with_hidden_states: bool) -> TokenBatch:
        logprobs = []
        hidden_states = []
        with self.profiler.measure("reference"):
            for micro_batch in self._split_micro_batches(batch):
                output = self.policy.compute_logprobs(micro_batch, REFERENCE_ADAPTER)
                logprobs.append(output.logprobs)
                if with_hidden_states:
                    hidden_states += output.get_token_hidden_states(micro_batch.completions)
        batch = batch.with_columns(ref_logprobs=torch.cat(logprobs))
        return batch.with_columns(ref_hidden_states=hidden_states) if with_hidden_states else batch

    def _sample_minibatches(self, batch: TokenBatch, step_count: int, update_index: int) -> Iterator[list[int]]:
        """Yield this rank's step indices for each minibatch of each epoch. `step_count` is over all ranks."""
        rng = np.random.default_rng([self.seed, update_index, 1 + self.process_group.rank])
        dialogues = self._group_dialogues(batch.completions)
        max_dialogue_count = max(self.process_group.all_gather(len(dialogues)))
        minibatch_count = min(math.ceil(step_count / self.minibatch_size), max_dialogue_count)
        for _ in range(self.epochs):
            for dialogue_indices in np.array_split(rng.permutation(len(dialogues)), minibatch_count):
                yield [step_index for index in dialogue_indices for step_index in dialogues[index]]

    def _group_dialogues(self, completions: Sequence[Completion]) -> list[list[int]]:
        """Group the indices of consecutive turns of a dialogue, which one pass over the last turn scores together."""
        dialogues: list[list[int]] = []
        for index, completion in enumerate(completions):
            if index > 0 and self.policy.backend.merges_dialogue_turns:
                previous_prompt, previous_ids = completions[index - 1].sequence
                if completion.source_prompt.extends(previous_prompt.source, previous_ids):
                    dialogues[-1].append(index)
                    continue
            dialogues.append([index])
        return dialogues

    def _split_micro_batches(self, batch: TokenBatch) -> Iterator[TokenBatch]:
        """Yield consecutive whole dialogues within `micro_batch_tokens`, not counting the shared prefix."""
        if len(batch) == 0:
            return
        prompts = [completion.prompt for completion in batch.completions]
        prefix_length = self.policy.backend.get_shared_prefix_length(prompts)
        step_indices: list[int] = []
        token_count = 0
        for dialogue in self._group_dialogues(batch.completions):
            dialogue_token_count = batch.completions[dialogue[-1]].token_count - prefix_length
            if step_indices and token_count + dialogue_token_count > self.micro_batch_tokens:
                yield batch[step_indices]
                step_indices = []
                token_count = 0
            step_indices += dialogue
            token_count += dialogue_token_count
        yield batch[step_indices]


def _check_losses(losses: Tensor, metric_sums: dict[str, float], step_count: int) -> None:
    if losses.shape != (step_count,):  # a mean over a micro-batch would make the gradient depend on its size
        raise UsageError(f"the loss has shape {list(losses.shape)}; it must have one entry per step, [{step_count}].")
    if not losses.isfinite().all():
        names = [name for name, metric_sum in metric_sums.items() if not math.isfinite(metric_sum)]
        raise RunError(
            f"the loss is not finite ({', '.join(names) or 'its sum'}). Resume with a lower --lr or --value-lr, or "
            "scale the rewards down."
        )

"""Data parallelism under torchrun or `accelerate launch`. Torch is imported only if there are several ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from vldac_lib.errors import RemoteUsageError, RunError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

# Ranks wait for the slowest one's simulators, so this exceeds every `startup_timeout_seconds`. Torch's is 30 minutes.
GLOO_TIMEOUT = timedelta(hours=12)


def get_world_size() -> int:
    """Return the number of ranks that the launcher started."""
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class ProcessGroup:
    """Collective operations. Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    gloo_group: Any = None  # gloo detects a dead rank at once, whereas NCCL waits for it

    @classmethod
    def join(cls) -> ProcessGroup:
        """Join the job that the launcher's environment variables describe, if any. Each rank selects its GPU."""
        if get_world_size() <= 1:
            return cls()

        import accelerate
        import torch

        state = accelerate.PartialState(cpu=not torch.cuda.is_available())
        return cls(
            rank=state.process_index,
            world_size=state.num_processes,
            local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            gloo_group=torch.distributed.new_group(backend="gloo", timeout=GLOO_TIMEOUT),
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Tensors in it must be on the CPU."""
        values = [value] * self.world_size
        if self.world_size > 1:
            self._run_collective("all_gather_object", values, value, group=self.gloo_group)
        return values

    def gather_items(self, items: Iterable[T]) -> list[T]:
        """Return the `items` of all ranks as one list, in rank order."""
        return [item for rank_items in self.all_gather(list(items)) for item in rank_items]

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, concatenated along the first dimension."""
        if self.world_size == 1:
            return tensor

        import torch

        return torch.cat(self.all_gather(tensor.cpu())).to(tensor.device)

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only. Every rank returns its result, or raises its `UsageError`."""
        result_and_error: list[Any] = [None, None]
        if self.is_main:
            try:
                result_and_error[0] = compute()
            except UsageError as main_error:
                result_and_error[1] = main_error
        if self.world_size > 1:
            self._run_collective("broadcast_object_list", result_and_error, group=self.gloo_group, src=0)
        result, error = result_and_error
        if error is None:
            return result
        raise error if self.is_main else RemoteUsageError(str(error))

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sum each gradient over the ranks. One that is None on all ranks stays None, so the optimizer skips it."""
        if self.world_size == 1:
            return

        import torch

        has_gradient_by_rank = self.all_gather([parameter.grad is not None for parameter in parameters])
        used_parameters = []
        gradients = []
        for index, parameter in enumerate(parameters):
            if any(has_gradient[index] for has_gradient in has_gradient_by_rank):
                used_parameters.append(parameter)
                gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        flat_gradient = torch.cat([gradient.flatten() for gradient in gradients])
        self._run_collective("all_reduce", flat_gradient, group=self.gloo_group if flat_gradient.is_cpu else None)
        sizes = [parameter.numel() for parameter in used_parameters]
        for parameter, gradient in zip(used_parameters, flat_gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _run_collective(self, name: str, *args: Any, **kwargs: Any) -> None:
        import torch.distributed

        try:
            getattr(torch.distributed, name)(*args, **kwargs)
        except RuntimeError as error:
            raise RunError(f"rank {self.rank} lost contact with another rank, whose output has the cause.") from error

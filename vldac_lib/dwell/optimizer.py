"""The optimizer of Dwell's losses, each of which fits in one backward pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from vldac_lib.optimizer import clip_gradients, make_adam, set_learning_rates


class ClippedAdam:
    """Adam in which each parameter group has its own learning rate, and is clipped to `max_grad_norm` separately."""

    def __init__(self, parameter_groups: Sequence[Sequence[nn.Parameter]], max_grad_norm: float) -> None:
        self.optimizer = make_adam(*parameter_groups)
        self.max_grad_norm = max_grad_norm

    def set_learning_rates(self, learning_rates: Sequence[float]) -> None:
        set_learning_rates(self.optimizer, learning_rates)

    def step(self, loss: Tensor) -> None:
        """Backpropagate the scalar `loss`, and take one optimizer step."""
        loss.backward()
        for group in self.optimizer.param_groups:
            clip_gradients(group["params"], self.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

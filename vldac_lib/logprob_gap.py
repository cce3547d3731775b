"""The limit on the difference between a sampler's log-probabilities and the trainer's."""

from dataclasses import dataclass

from torch import Tensor

# At temperature 1: for the largest gap in float32, and for the mean gap in bfloat16.
DEFAULT_LIMITS = {"float32": 0.005, "bfloat16": 0.25}


@dataclass(frozen=True)
class LogprobGapLimit:
    dtype: str
    temperature: float
    max_gap: float | None = None  # None: the default for the dtype and temperature

    def describe_violation(self, gaps: Tensor) -> str | None:
        """Return why rounding cannot explain the absolute differences `gaps`, or None if it can."""
        limit = self.max_gap or DEFAULT_LIMITS[self.dtype] / self.temperature
        if self.dtype == "float32":
            gap = gaps.max().item()
            amount = f"by up to {gap:.3g}"
        else:  # in bfloat16, the largest of many gaps is large by chance
            gap = gaps.mean().item()
            amount = f"by {gap:.3g} on average"
        if gap <= limit:
            return None
        return f"log-probabilities differ {amount}, above the limit of {limit:.3g}"

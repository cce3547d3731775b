"""Wall time per phase of an update, and its FLOP count. CUDA is asynchronous, so its phases are approximate."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = ("simulator", "vision", "sampling", "reference", "update")


class Profiler:
    def __init__(self) -> None:
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.flop_count = 0  # of the matrix products with frozen weights
        self._phase_stack: list[str] = []

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        """Add the block's duration to `phase`. The duration of a nested phase counts for that phase only."""
        start_time = time.perf_counter()
        self._phase_stack.append(phase)
        try:
            yield
        finally:
            elapsed_seconds = time.perf_counter() - start_time
            self._phase_stack.pop()
            self.phase_seconds[phase] += elapsed_seconds
            if self._phase_stack:
                self.phase_seconds[self._phase_stack[-1]] -= elapsed_seconds

    def reset(self) -> None:
        self.phase_seconds.clear()
        self.flop_count = 0

    def get_metrics(self, total_seconds: float) -> dict[str, float]:
        """Return the metrics of the `total_seconds` since the last `reset`."""
        metrics = {f"seconds/{phase}": self.phase_seconds[phase] for phase in PHASES}
        metrics["gflops_per_second"] = self.flop_count / 1e9 / total_seconds
        return metrics

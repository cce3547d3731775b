"""The machine that a benchmark runs on, and its peak rate of matrix products."""

import platform
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vldac_lib.linear import compute_linear
from vldac_lib.provenance import get_versions

MATRIX_SHAPE = (2048, 1024)
REPEAT_COUNT = 8


def measure_machine() -> dict[str, Any]:
    """Return the device and the versions. For a CPU, add the peak float32 rates of vldac's kernel and of torch's."""
    details = {"threads": torch.get_num_threads(), "provenance": get_versions()}
    if torch.cuda.is_available():
        return {"device": torch.cuda.get_device_name(), **details}
    inputs = torch.randn(MATRIX_SHAPE)
    weight = torch.randn(MATRIX_SHAPE)
    return {
        "device": f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}",
        **details,
        "gflops_per_second": _measure_peak_gflops(compute_linear, inputs, weight),
        "stock_gflops_per_second": _measure_peak_gflops(torch.nn.functional.linear, inputs, weight),
    }


def _measure_peak_gflops(linear: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, weight: Tensor) -> float:
    seconds = min(timeit.repeat(lambda: linear(inputs, weight), number=1, repeat=REPEAT_COUNT))
    flop_count = 2 * len(inputs) * weight.numel()
    return flop_count / 1e9 / seconds

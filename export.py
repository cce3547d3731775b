"""Merge a run's adapter into its model, for stock transformers, `vllm serve` and benchmark harnesses.

python export.py runs/NAME merged
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from vldac_lib.cli import run_command
from vldac_lib.merge import ExportDtype, export_merged_model

MIN_REPORTED_ROUNDING_ERROR = 0.01


@dataclass
class ExportConfig:
    """Write a run's model with its adapter merged in, and the base model's own processor."""

    run: tyro.conf.Positional[str]
    """A run directory."""
    out: tyro.conf.Positional[str]
    """A new directory."""
    dtype: ExportDtype | None = None
    """Type of the weights. None: the run's."""
    checkpoint: str = "last"
    """The adapter to merge: last, best, or the step of one that --save-every kept."""
    model: str = ""
    """The location of the run's base model, if it has moved. Its weights must be the same."""


def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(ExportConfig, args=argv)
    rounding_error = export_merged_model(options.run, options.out, options.dtype, options.checkpoint, options.model)
    message = f"Wrote {options.out}."
    if rounding_error >= MIN_REPORTED_ROUNDING_ERROR:
        message += (
            f" Rounding the weights adds noise {rounding_error:.0%} the size of the adapter's change;"
            " --dtype float32 adds none."
        )
    print(message)


if __name__ == "__main__":
    run_command(main)

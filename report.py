"""Write one self-contained HTML page for some runs: curves, scores and an episode viewer.

python report.py runs/NAME
python report.py runs/a runs/b --out both.html
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from vldac_lib.cli import run_command
from vldac_lib.errors import UsageError
from vldac_lib.run_directory import METRICS_FILE


@dataclass
class ReportConfig:
    """Write a report. Runs of one method that differ only in their seed share a line and a band."""

    runs: tyro.conf.Positional[list[Path]]
    """Run directories, or directories that contain them."""
    out: Path | None = None
    """The HTML file. Default: report.html in the directory, if only one is named, or else in the working directory."""


def get_output_path(options: ReportConfig) -> Path:
    if options.out is None:
        output_directory = options.runs[0] if len(options.runs) == 1 else Path()
        return output_directory / "report.html"
    if options.out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {options.out} must end in .html.")
    return options.out


def find_run_directories(directories: Sequence[Path]) -> list[Path]:
    """Return the runs under `directories`. A directory that contains no metrics is taken to be a run itself."""
    run_directories = []
    for directory in directories:
        nested_directories = sorted(path.parent for path in directory.rglob(METRICS_FILE))
        run_directories += nested_directories or [directory]
    return run_directories


def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(ReportConfig, args=argv)
    if not options.runs:
        raise UsageError("name one or more run directories.")
    output_path = get_output_path(options)

    from vldac_lib.reporting.html_report import write_report  # matplotlib is slow to import

    write_report(find_run_directories(options.runs), output_path)
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    run_command(main)

"""How a results table is declared: the runs to train, how each row evaluates one, and the results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Scale = Literal["paper", "cpu"]
Harness = Literal["balrog", "lmms_eval"]


@dataclass(frozen=True)
class TrainingSpec:
    """One training command, which is run once per seed.

    Attributes:
        name: The directory of its seeds. Tables that use the same name share those runs.
        command: A script and its flags, quoted as for a shell.
        init: The training whose adapter, of the same seed, this one starts from.
        script_path: The file of a script that the user named. None: the command's script is a built-in one.
    """

    name: str
    command: str
    init: "TrainingSpec | None" = None
    script_path: Path | None = None


@dataclass(frozen=True)
class RowSpec:
    """One evaluation of a training.

    Attributes:
        labels: The cells under the table's `label_columns`.
        paper_result: The published result, as text.
        eval_flags: Flags for eval.py.
        harness: The external harness that scores the run, or None for held-out episodes.
        metric_filter: Only the harness metrics whose names contain this are shown.
        max_seeds: An upper bound on --seeds.
        episode_fraction: The fraction of --episodes to evaluate.
        as_percentage: The harness reports fractions, and `paper_result` is in percent.
        labelled_settings: The name and value of each setting that `labels` state.
    """

    labels: tuple[str, ...]
    training: TrainingSpec
    paper_result: str = ""
    eval_flags: str = ""
    harness: Harness | None = None
    metric_filter: str = ""
    max_seeds: int | None = None
    episode_fraction: float = 1
    as_percentage: bool = False
    labelled_settings: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class TableSpec:
    """A table whose rows all have a harness, or all have none.

    Attributes:
        paper_source: What the rows' `paper_result` measures. If it is empty, the table has no Paper column.
    """

    title: str
    label_columns: tuple[str, ...]
    rows: list[RowSpec]
    paper_source: str = ""

    @property
    def uses_harnesses(self) -> bool:
        return any(row.harness for row in self.rows)


class SeedResult(NamedTuple):
    """The score of one run, or why it has none."""

    run_directory: Path
    score: dict[str, Any]  # the output of eval.py --json; empty after a failure
    failure: str = ""  # the error message
    log_path: Path | None = None  # of a failure
    seed: int = 0


class RowResult(NamedTuple):
    labels: tuple[str, ...]
    seed_results: list[SeedResult]  # ordered by seed; empty for a skipped row
    spec: RowSpec | None = None  # None for runs that the user named


@dataclass(frozen=True)
class TableResult:
    """A table to write. The first three attributes are as in `TableSpec`.

    Attributes:
        notes: Sentences for the caption.
    """

    title: str
    label_columns: tuple[str, ...]
    paper_source: str
    rows: list[RowResult]
    notes: tuple[str, ...] = ()

    @property
    def uses_harnesses(self) -> bool:
        return any(row.spec and row.spec.harness for row in self.rows)

    def get_seed_results(self) -> list[SeedResult]:
        return [seed_result for row in self.rows for seed_result in row.seed_results]

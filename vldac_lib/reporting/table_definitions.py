"""The rows of each table of tables.py, with the published results that they are compared to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from vldac_lib.errors import UsageError
from vldac_lib.reporting.table_settings import resolve_training
from vldac_lib.reporting.table_specs import RowSpec, Scale, TableSpec, TrainingSpec
from vldac_lib.settings import get_flag

METHOD_COLUMNS = ("Environment", "Method")
PLOT_SOURCE = "Qwen2-VL-7B's success on training episodes, read off its plots, with no interval"
MINIWORLD_TASKS = ("hallway", "oneroom", "fourrooms", "wallgap")
SMALL_FRAME_FLAGS = "--frames 1 --image-size 64"  # the `cpu` preset keeps the paper's four large frames in MiniWorld
SHORT_THOUGHT_FLAGS = "--reply thoughts --max-reply-tokens 4"  # as many as are practical on a CPU
PAPER_TOTAL_STEPS = {"alfworld": 28000, "webshop": 2000}  # where they differ from the environment's default


# VL-DAC's paper


def _get_script_command(method: str) -> str:
    """`method` is vldac or a baseline's preset, such as rl4vlm-kl."""
    if method == "vldac":
        return "vldac.py"
    baseline_name, _, _ = method.partition("-")
    return f"baselines.py --method {baseline_name}"


def _make_training(method: str, env: str, scale: Scale) -> TrainingSpec:
    """Return the training of `method` on `env`, which is one of the paper's environments or MINIWORLD_TASKS."""
    presets = scale if method == "vldac" else f"{scale},{method}"
    parts = [_get_script_command(method), f"--config {presets}"]
    if env in MINIWORLD_TASKS:
        parts.append(f"--env miniworld-{env}")
    elif env == "alfworld" and scale == "paper":  # the paper's ALFWorld needs Unity, and so a GPU
        parts.append("--env alfworld-thor")
    else:
        parts.append(f"--env {env}")

    if scale == "paper":
        if env in PAPER_TOTAL_STEPS:
            parts.append(f"--total-steps {PAPER_TOTAL_STEPS[env]}")
        if method == "rl4vlm" and env == "alfworld":
            parts.append("--thought-coef 0.2")
    else:
        if env in MINIWORLD_TASKS:
            parts.append(f"{SMALL_FRAME_FLAGS} --total-steps 16384")
        parts.append(SHORT_THOUGHT_FLAGS)  # without thoughts, RL4VLM's ratio would equal VL-DAC's

    if method == "loop" and env in MINIWORLD_TASKS:  # 32 whole episodes would be as long as eight rollouts
        rollout_steps = 64 if scale == "paper" else 32
        parts.append(f"--num-envs 8 --rollout-steps {rollout_steps}")
    return TrainingSpec(f"{env}-{method}", " ".join(parts))


def _make_method_rows(paper_results: dict[str, dict[str, str]], scale: Scale) -> list[RowSpec]:
    """Return one row per entry of `paper_results`, which is keyed by environment and then by method."""
    rows = []
    for env, results_by_method in paper_results.items():
        for method, paper_result in results_by_method.items():
            rows.append(RowSpec((env, method), _make_training(method, env, scale), paper_result))
    return rows


def define_rl4vlm_table(scale: Scale) -> TableSpec:
    paper_results = {
        "hallway": {"vldac": "0.99", "rl4vlm": "0.73"},
        "oneroom": {"vldac": "0.98", "rl4vlm": "0.73"},
        "fourrooms": {"vldac": "0.30", "rl4vlm": "0.15"},
        "wallgap": {"vldac": "0.12", "rl4vlm": "0.10"},
        "ezpoints": {"vldac": "0.84", "rl4vlm": "0.90"},
        "alfworld": {"vldac": "", "rl4vlm": ""},
    }
    rows = _make_method_rows(paper_results, scale)
    return TableSpec("VL-DAC against RL4VLM", METHOD_COLUMNS, rows, f"{PLOT_SOURCE}, at 50,000 steps")


def define_loop_table(scale: Scale) -> TableSpec:
    paper_results = {
        "hallway": {"vldac": "1.00", "loop": "0.77"},
        "oneroom": {"vldac": "0.98", "loop": "0.21"},
        "fourrooms": {"vldac": "0.28", "loop": "0.12"},
        "wallgap": {"vldac": "0.13", "loop": "0.12"},
    }
    rows = _make_method_rows(paper_results, scale)
    return TableSpec("VL-DAC against LOOP", METHOD_COLUMNS, rows, f"{PLOT_SOURCE}, at update 75")


def define_stabilisers_table(scale: Scale) -> TableSpec:
    results_by_method = {
        "rl4vlm": "0.72",
        "rl4vlm-warmup": "0.83",
        "rl4vlm-stop-gradient": "0.96",
        "rl4vlm-kl": "0.92",
        "rl4vlm-all": "0.99",
        "vldac": "0.98",
    }
    rows = _make_method_rows({"oneroom": results_by_method}, scale)
    return TableSpec("RL4VLM with VL-DAC's stabilisers", METHOD_COLUMNS, rows, f"{PLOT_SOURCE}, at 50,000 steps")


BALROG_PAPER_RESULTS = {"naive": "3.21 to 4.19", "cot": "3.94 to 6.02"}  # by agent, with text observations
BALROG_INPUT_FLAGS = {"text": "", "images": "--images", "blanked": "--blind"}
LMMS_EVAL_BENCHMARKS = (  # training environment, title, task, metric filter, the paper's result
    ("oneroom", "VSI-Bench", "vsibench", "route_planning", "30.93 to about 32.4"),
    ("oneroom", "ERQA", "erqa", "", "38.25 to about 39.5"),
    ("webshop", "VisualWebBench", "visualwebbench", "", "+2%"),
    ("oneroom", "General", "general", "", "no loss"),
)
FRACTION_TASKS = ("vsibench", "erqa")  # lmms-eval reports fractions for them, and the paper percentages


def define_transfer_table(scale: Scale) -> TableSpec:
    """The flags that locate each harness come from the user, through --balrog and --lmms-eval."""
    rows = []
    for agent, paper_result in BALROG_PAPER_RESULTS.items():
        for input_name, input_flag in BALROG_INPUT_FLAGS.items():
            row = RowSpec(
                labels=("alfworld", f"BALROG {agent}, {input_name}"),
                training=_make_training("vldac", "alfworld", scale),
                paper_result=paper_result if input_name == "text" else "",
                eval_flags=f"--agent {agent} {input_flag}",
                harness="balrog",
                metric_filter="overall",
            )
            rows.append(row)
    for env, title, task, metric_filter, paper_result in LMMS_EVAL_BENCHMARKS:
        row = RowSpec(
            labels=(env, title),
            training=_make_training("vldac", env, scale),
            paper_result=paper_result,
            eval_flags=f"--lmms-eval {task}",
            harness="lmms_eval",
            metric_filter=metric_filter,
            as_percentage=task in FRACTION_TASKS,
        )
        rows.append(row)
    return TableSpec("Transfer to benchmarks", ("Trained on", "Benchmark"), rows, "Qwen2-VL-7B, base to tuned")


# This project's comparisons and controls


def _make_numberline_training(method: str, scale: Scale, extra_flag: str = "") -> TrainingSpec:
    """`extra_flag` is one flag and its value, such as `--lr 0.02`. It becomes part of the name."""
    name = "-".join(["numberline", method, *extra_flag.removeprefix("--").split()])
    budget_flags = f"{SHORT_THOUGHT_FLAGS} --total-steps 4096" if scale == "cpu" else "--total-steps 15000"
    command = f"{_get_script_command(method)} --config {scale} --env numberline {budget_flags} {extra_flag}"
    return TrainingSpec(name, command.strip())


def define_methods_table(scale: Scale) -> TableSpec:
    rows = []
    vldac_training = _make_numberline_training("vldac", scale)
    for policy in ("random", "base"):
        rows.append(RowSpec(("numberline", policy), vldac_training, eval_flags=f"--policy {policy}", max_seeds=1))
    for method in ("vldac", "rl4vlm", "loop", "grpo"):
        rows.append(RowSpec(("numberline", method), _make_numberline_training(method, scale)))
    return TableSpec("Four methods, with sampled thoughts", METHOD_COLUMNS, rows)


def define_sweep_table(scale: Scale, training_flags: Sequence[str] = ()) -> TableSpec:
    """The rates are around the default, which `training_flags` can change, for example with --model."""
    default_lr = resolve_training(_make_numberline_training("vldac", scale), training_flags)["lr"]
    sweeps = (  # method, setting, default value, values
        ("vldac", "lr", default_lr, (default_lr / 2, default_lr, default_lr * 2)),
        ("rl4vlm", "thought_coef", 0.5, (0.1, 0.5, 1)),
    )
    rows = []
    for method, name, default_value, values in sweeps:
        for value in values:
            setting = f"{get_flag(name)} {value}"
            extra_flag = "" if value == default_value else setting  # the default is a run of the `methods` table
            training = _make_numberline_training(method, scale, extra_flag)
            rows.append(RowSpec((method, setting), training, max_seeds=1, labelled_settings=((name, value),)))
    return TableSpec("VL-DAC's rate and RL4VLM's coefficient, on NumberLine", ("Method", "Setting"), rows)


def _make_rooms_training(scale: Scale) -> TrainingSpec:
    """Return the training of one policy on both OneRoom and Hallway."""
    if scale == "paper":
        return TrainingSpec("rooms", "vldac.py --config paper --env miniworld-oneroom,miniworld-hallway")
    first_stage = TrainingSpec("rooms", "vldac.py --config cpu,cpu-rooms")
    return TrainingSpec("rooms-finish", "vldac.py --config cpu,cpu-rooms,cpu-rooms-finish", init=first_stage)


def define_controls_table(scale: Scale) -> TableSpec:
    """The policy for OneRoom and Hallway: in those tasks, in unseen ones, and with its observations perturbed."""
    default_training = TrainingSpec("miniworld", f"vldac.py --config {scale} --env miniworld")
    rooms_training = _make_rooms_training(scale)
    paper_results = {"hallway": "0.99", "oneroom": "0.98"}  # of the tasks that it is trained on
    # A failed episode takes 128 steps, so on a CPU the rows that mostly fail have fewer episodes.
    fraction = 0.25 if scale == "cpu" else 1

    rows = []
    for task in MINIWORLD_TASKS:
        env_flags = f"--env miniworld-{task}"
        if scale == "cpu":
            env_flags += f" {SMALL_FRAME_FLAGS}"
        random_flags = f"{env_flags} --policy random"
        rows += [
            RowSpec(
                (task, "random"), default_training, eval_flags=random_flags, max_seeds=1, episode_fraction=fraction
            ),
            RowSpec((task, "default run"), default_training, eval_flags=env_flags, episode_fraction=fraction),
        ]
        if task not in paper_results:
            rows.append(RowSpec((task, "rooms run"), rooms_training, eval_flags=env_flags, episode_fraction=fraction))
            continue
        rows.append(RowSpec((task, "rooms run"), rooms_training, paper_results[task], eval_flags=env_flags))
        for control in ("blind", "other-frames", "redrawn"):
            labels = (task, f"rooms run, {control}")
            control_flags = f"{env_flags} --{control}"
            rows.append(RowSpec(labels, rooms_training, eval_flags=control_flags, episode_fraction=fraction))
    paper_source = f"{PLOT_SOURCE}, with one run a room"
    return TableSpec("MiniWorld's rooms, and the controls", ("Environment", "Policy"), rows, paper_source)


# VAGEN's paper

VAGEN_ENVS = ("sokoban", "frozenlake", "navigation", "primitive-skill", "svg")  # the order of the results below
VAGEN_UNTRAINED_RESULTS = (0.14, 0.14, 0.24, 0.00, 0.54)
VAGEN_RESULTS = {  # by variant, whose preset is vagen-VARIANT
    "no-think": (0.57, 0.09, 0.00, 0.00, 0.76),
    "free-think": (0.57, 0.68, 0.67, 0.66, 0.78),
    "state-estimation": (0.56, 0.68, 0.74, 0.00, 0.78),
    "transition-modelling": (0.41, 0.76, 0.62, 0.82, 0.77),
    "base": (0.61, 0.71, 0.79, 0.91, 0.78),
    "full": (0.79, 0.74, 0.81, 0.97, 0.79),
    "grpo": (0.20, 0.57, 0.85, 0.25, 0.79),
    "turn-ppo": (0.38, 0.70, 0.81, 0.25, 0.77),
}
VAGEN_FORMAT_VARIANTS = ("no-think", "free-think", "state-estimation", "transition-modelling")  # named as their format


def _make_vagen_training(variant: str, env: str, scale: Scale) -> TrainingSpec:
    """On a CPU, RL starts from two stages of supervised training in the variant's reply format."""
    presets = "paper"
    init = None
    if scale == "cpu":
        presets = "cpu,cpu-lake,cpu-lake-rl"
        reply_format = variant if variant in VAGEN_FORMAT_VARIANTS else "world-modelling"
        for stage in ("look", "start"):
            command = f"imitate.py --config cpu,cpu-lake,cpu-lake-{stage} --format {reply_format}"
            init = TrainingSpec(f"{env}-{stage}-{reply_format}", command, init)

    command = f"vagen.py --config {presets},vagen-{variant} --env {env}"
    if env == "svg":
        command += " --judge none"
    return TrainingSpec(f"{env}-vagen-{variant}", command, init)


def _make_vagen_start_row(env: str, training: TrainingSpec) -> RowSpec:
    """Return the row of the policy that `training` starts from."""
    paper_result = f"{VAGEN_UNTRAINED_RESULTS[VAGEN_ENVS.index(env)]:.2f}"
    if training.init:
        return RowSpec((env, "start"), training.init, paper_result)
    return RowSpec((env, "start"), training, paper_result, eval_flags="--policy base")


def define_vagen_table(scale: Scale) -> TableSpec:
    env_names = ("frozenlake",) if scale == "cpu" else VAGEN_ENVS
    rows = []
    for env in env_names:
        for variant, paper_results in VAGEN_RESULTS.items():
            training = _make_vagen_training(variant, env, scale)
            if variant == "base":
                rows.append(_make_vagen_start_row(env, training))
            paper_result = paper_results[VAGEN_ENVS.index(env)]
            rows.append(RowSpec((env, variant), training, f"{paper_result:.2f}"))
    paper_source = "Qwen2.5-VL-3B's success in its Table 2, and for svg the mean of two similarities, on its own tasks"
    return TableSpec("VAGEN's formats and estimators", METHOD_COLUMNS, rows, paper_source)


TABLES: dict[str, Callable[[Scale], TableSpec]] = {
    "rl4vlm": define_rl4vlm_table,
    "loop": define_loop_table,
    "stabilisers": define_stabilisers_table,
    "transfer": define_transfer_table,
    "methods": define_methods_table,
    "sweep": define_sweep_table,
    "controls": define_controls_table,
    "vagen": define_vagen_table,
}


def define_table(name: str, scale: Scale, training_flags: Sequence[str]) -> TableSpec:
    if name == "sweep":  # the only table whose rows depend on the flags
        return define_sweep_table(scale, training_flags)
    return TABLES[name](scale)


def select_rows(table: TableSpec, selectors: Sequence[str]) -> TableSpec:
    """Return `table` with the rows that match any of `selectors`, or with all rows if there are none.

    A selector is a label, or several labels of one row joined by "/". A label may have shell wildcards.
    """
    if not selectors:
        return table
    selected_rows = set()
    for selector in selectors:
        matching_rows = [row for row in table.rows if _matches_selector(row, selector)]
        if not matching_rows:
            row_names = "; ".join("/".join(row.labels) for row in table.rows)
            raise UsageError(f"--rows {selector} matches no row. The rows are: {row_names}.")
        selected_rows.update(matching_rows)
    return replace(table, rows=[row for row in table.rows if row in selected_rows])


def _matches_selector(row: RowSpec, selector: str) -> bool:
    for pattern in selector.lower().split("/"):
        if not any(fnmatchcase(label.lower(), pattern) for label in row.labels):
            return False
    return True

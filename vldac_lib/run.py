"""The lifecycle of a run: lock its directory, resume, log each update, and leave a checkpoint however it ends."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Self

from torch import Tensor

from vldac_lib import checkpoint, kept_adapters
from vldac_lib.checkpoint import AdaptedModel, Stateful
from vldac_lib.episode_files import Annotation, summarize_episode
from vldac_lib.errors import RunError, UsageError
from vldac_lib.files import write_atomically
from vldac_lib.logger import Logger
from vldac_lib.model.families import compute_model_digest
from vldac_lib.periodic_evaluation import AgentOpener, PeriodicEvaluator
from vldac_lib.prompts import PromptBuilder
from vldac_lib.provenance import make_provenance
from vldac_lib.resolve import ConfigT
from vldac_lib.rollout import Collector, Rollout, SamplerAgent
from vldac_lib.rollout_metrics import OutcomeTracker, compute_reply_metrics
from vldac_lib.run_directory import INITIAL_ADAPTER_FILE, SCRIPT_FILE, STATE_FILE, format_run_config
from vldac_lib.run_lock import RunLock, make_default_directory
from vldac_lib.runtime import Runtime
from vldac_lib.scripts import ScriptRecord
from vldac_lib.settings_file import RUN_CONFIG_FILE
from vldac_lib.signals import SignalGuard

MAX_WEIGHT_MAGNITUDE = 1e6  # of an adapter; one step of Adam moves a weight by about the learning rate


class Run(Generic[ConfigT]):
    """Create it with `start_run`, and use it as a context manager.

    A copy of the state after the last complete update is always in memory, so a stop at any moment saves an exact
    checkpoint. Only rank 0 accesses the directory, so other machines need not see it.

    Attributes:
        config: The resolved settings.
        update_count: The number of updates that have ended.
        initial_adapter: The weights that --init names, if any.
    """

    def __init__(
        self,
        config: ConfigT,
        prompt_builder: PromptBuilder,
        script: ScriptRecord,
        script_source: bytes,
        runtime: Runtime,
    ) -> None:
        self.config = config
        self.prompt_builder = prompt_builder
        self.runtime = runtime
        self._process_group = runtime.process_group
        self._script = script
        self._script_source = script_source
        self._signal_guard = SignalGuard()
        self._lock: RunLock | None = None
        self._logger: Logger | None = None
        self._evaluator: PeriodicEvaluator | None = None

        self.initial_adapter = self._process_group.broadcast_from_main(self._load_initial_adapter)
        self.directory, self._state = self._process_group.broadcast_from_main(self._open_directory)
        self._progress: dict[str, Any] = self._state["progress"] if self._state else {"update": 0, "seconds": 0.0}
        self.update_count: int = self._progress["update"]
        self._outcomes = OutcomeTracker(config.env_names, self._progress)
        self._saved_step: int = self._state["collector"]["steps"] if self._state else 0
        self._has_unsaved_state = False
        self._save_time: float | None = None
        self._annotations: dict[int, dict[int, Annotation]] = defaultdict(dict)  # by episode index and step index

    def __enter__(self) -> Self:
        self._signal_guard.install()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._signal_guard.is_deferring = True
        try:
            if self._logger:
                self._finish(self._logger, succeeded=exception_type is None)
        finally:
            if self._lock:
                self._lock.release()
            self._signal_guard.uninstall()

    def iterate_updates(
        self,
        policy: AdaptedModel,
        learner: Stateful,
        collector: Collector,
        is_unfinished: Callable[[], bool] = lambda: False,
        open_eval_agent: AgentOpener | None = None,
        **other_components: Stateful,
    ) -> Iterator[int]:
        """Restore the components from any checkpoint, and yield the index of each update.

        Updates continue until `total_steps` are collected, the warm-up is over and `is_unfinished()` is false. End each
        with `log_update`.

        Args:
            open_eval_agent: Opens the agent for evaluation during training. Default: the collector's `SamplerAgent`.
        """
        if collector.prompt_builder is not self.prompt_builder:
            raise UsageError("the collector must use run.prompt_builder, which is the one that the run records.")
        self._policy = policy
        self._collector = collector
        self._is_unfinished = is_unfinished
        self._evaluator = self._make_evaluator(open_eval_agent)
        self._components: dict[str, Stateful] = {"policy": policy, "learner": learner, "collector": collector}
        self._components |= other_components
        config_text = self._process_group.broadcast_from_main(self._format_config)
        if self._state:
            for name, component in self._components.items():
                component.load_state_dict(self._state[name])
        with self._signal_guard.defer_signals():
            if self._process_group.is_main:
                self._start_logging(config_text)
            self._snapshot_state()
            self._save_state()

        while not self._is_complete():
            self._update_start_time = time.perf_counter()
            self._update_start_step = collector.step_count
            self._update_start_image_count = policy.prompt_encoder.encoded_image_count
            self._update_start_overlong_count = collector.overlong_prompt_count
            self.runtime.profiler.reset()
            yield self.update_count

    def log_update(
        self,
        rollout: Rollout,
        metrics: Mapping[str, Any],
        annotations: Mapping[str, Sequence[Any]] | None = None,
        progress_label: str = "",
    ) -> None:
        """End an update: check the weights, evaluate and save if that is due, and log.

        Args:
            metrics: The method's own, which are logged beside the shared ones.
            annotations: Columns with one JSON value per transition, such as "value", for the sample episodes.
            progress_label: Shown in the progress bar.
        """
        self.update_count += 1
        self._check_divergence(rollout)
        active_episodes = self._collector.active_episodes.values()
        self._policy.prompt_encoder.retain_images(episode.prompt for episode in active_episodes)
        self._store_annotations(rollout, annotations or {})
        episode_summaries = self._process_group.gather_items(
            {"started_at": episode.started_at, **summarize_episode(episode)} for episode in rollout.finished_episodes
        )
        active_starts = self._process_group.gather_items(
            (episode.env_name, episode.started_at) for episode in active_episodes
        )
        self._outcomes.update(episode_summaries, active_starts)
        all_metrics = self._collect_metrics(rollout, metrics)
        all_metrics["cohort_step"] = min((start for _, start in active_starts), default=all_metrics["step"])
        evaluator = self._evaluator
        if evaluator and evaluator.is_due(all_metrics, self._outcomes.mean_episode_length, self._is_complete()):
            all_metrics |= evaluator.evaluate(all_metrics["step"])

        with self._signal_guard.defer_signals():
            if self._logger:
                self._write_logs(self._logger, rollout, all_metrics, episode_summaries, progress_label)
            for episode_index in self._annotations.keys() - {episode.index for episode in active_episodes}:
                del self._annotations[episode_index]
            self._progress = {"update": all_metrics["update"], "seconds": all_metrics["seconds"]}
            self._progress |= self._outcomes.state_dict()
            self._progress["evaluation"] = evaluator.state_dict() if evaluator else {}
            self._snapshot_state()
            self._keep_adapters(all_metrics)
            if time.monotonic() - (self._save_time or 0) >= self.config.checkpoint_seconds:
                self._save_state()

    def _is_complete(self) -> bool:
        has_all_steps = self._collector.step_count >= (self.config.total_steps or 0)
        return has_all_steps and self.update_count >= self.config.get_min_update_count() and not self._is_unfinished()

    def _load_initial_adapter(self) -> dict[str, Tensor] | None:
        init_directory = getattr(self.config, "init", "")
        if not init_directory:
            return None
        run_directory = Path(self.config.resume)
        has_started = any((run_directory / name).exists() for name in (STATE_FILE, INITIAL_ADAPTER_FILE))
        if self.config.resume and has_started:
            return checkpoint.load_initial_adapter(run_directory)
        return checkpoint.load_adapter(Path(init_directory))

    def _open_directory(self) -> tuple[Path, dict[str, Any] | None]:
        """Create and lock the run directory, and return it with its checkpoint."""
        config = self.config
        directory = Path(config.resume or config.out or make_default_directory(config.env, config.seed))
        self._lock = RunLock(directory, is_new_run=not config.resume)
        try:
            return directory, checkpoint.load_checkpoint(directory)
        except UsageError:
            self._lock.release()
            raise

    def _make_evaluator(self, open_agent: AgentOpener | None) -> PeriodicEvaluator | None:
        if open_agent is None and isinstance(self._collector.agent, SamplerAgent):
            open_agent = self._collector.agent.open
        if open_agent is not None:
            saved_state = self._progress.get("evaluation", {})
            return PeriodicEvaluator(self.config, self._policy, self._collector, open_agent, saved_state)
        if self.config.eval_every:
            raise UsageError("--eval-every needs the script to pass open_eval_agent to iterate_updates.")
        return None

    def _format_config(self) -> str:
        model_digest = compute_model_digest(self._policy.model)
        return format_run_config(
            self.config, make_provenance(self.config, self._script, model_digest, self._saved_step)
        )

    def _start_logging(self, config_text: str) -> None:
        print(f"Run directory: {self.directory}", flush=True)
        with checkpoint.report_save_errors(self.directory):
            # Once config.yaml exists, the run can be resumed. Until then, the directory counts as unused.
            with write_atomically(self.directory / RUN_CONFIG_FILE) as temporary_path:
                temporary_path.write_text(config_text)
            if not (self.directory / SCRIPT_FILE).exists():
                with write_atomically(self.directory / SCRIPT_FILE) as temporary_path:
                    temporary_path.write_bytes(self._script_source)
        if self.initial_adapter:
            checkpoint.save_initial_adapter(self.directory, self.initial_adapter)
        with self._report_log_errors():
            self._logger = Logger(
                self.directory,
                step=self._collector.step_count,
                total_steps=self.config.total_steps or 0,
                file_sizes=self._state["logs"] if self._state else [0, 0],
                wandb_project=self.config.wandb,
                wandb_settings=vars(self.config),
            )

    @contextmanager
    def _report_log_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write the logs in {self.directory} ({error.strerror}).") from None

    def _check_divergence(self, rollout: Rollout) -> None:
        """Raise `RunError` before a diverged update can replace the last good state."""
        weights = self._policy.lora.peft_model.parameters()
        is_bounded = all(weight.abs().max() < MAX_WEIGHT_MAGNITUDE for weight in weights if weight.requires_grad)
        is_sound = is_bounded and self._policy.has_finite_outputs(rollout.completions)
        if not all(self._process_group.all_gather(is_sound)):
            raise RunError(
                f"update {self.update_count} diverged: its weights are huge or its outputs are not finite, "
                "so it is discarded. Resume with a lower --lr or --value-lr."
            )

    def _keep_adapters(self, metrics: Mapping[str, Any]) -> None:
        if not (self._logger and self._state):
            return
        interval = self.config.save_every
        kept_adapters.keep_if_periodic(self.directory, self._state, self._policy, interval, self._update_start_step)
        if "eval/success_rate" in metrics:
            kept_adapters.keep_if_best(self.directory, self._state, self._policy, metrics)

    def _store_annotations(self, rollout: Rollout, columns: Mapping[str, Sequence[Any]]) -> None:
        for index, transition in enumerate(rollout.transitions):
            annotation = {name: column[index] for name, column in columns.items()}
            self._annotations[transition.episode_index][transition.step_index] = annotation

    def _collect_metrics(self, rollout: Rollout, method_metrics: Mapping[str, Any]) -> dict[str, Any]:
        reply_metrics = compute_reply_metrics(rollout, self._process_group)
        counts = {
            "frames_encoded": self._policy.prompt_encoder.encoded_image_count - self._update_start_image_count,
            "restarts": self._collector.env_pool.restart_count,
            "overlong_prompts": self._collector.overlong_prompt_count - self._update_start_overlong_count,
        }
        counts_by_rank = self._process_group.all_gather(counts)
        elapsed_seconds = time.perf_counter() - self._update_start_time
        return {
            "step": self._collector.step_count,
            "update": self.update_count,
            "seconds": self._progress["seconds"] + elapsed_seconds,
            **self._outcomes.get_metrics(),
            **reply_metrics,
            **method_metrics,
            **{name: sum(rank_counts[name] for rank_counts in counts_by_rank) for name in counts},
            "steps_per_second": (self._collector.step_count - self._update_start_step) / elapsed_seconds,
            **self.runtime.profiler.get_metrics(elapsed_seconds),
        }

    def _write_logs(
        self,
        logger: Logger,
        rollout: Rollout,
        metrics: dict[str, Any],
        episode_summaries: list[dict[str, Any]],
        progress_label: str,
    ) -> None:
        recorded_episodes = [episode for episode in rollout.finished_episodes if episode.frames]
        with self._report_log_errors():
            logger.log_update(metrics, episode_summaries, progress_label)
            if recorded_episodes:
                episode = recorded_episodes[-1]
                annotations_by_step = self._annotations[episode.index]
                annotations = [annotations_by_step.get(index, {}) for index in range(len(episode.transitions))]
                logger.log_sample_episode(metrics["update"], episode, annotations)

    def _snapshot_state(self) -> None:
        # Every rank takes part, because some components gather their state.
        state = {name: component.state_dict() for name, component in self._components.items()}
        if self._logger:
            state |= {"progress": self._progress, "logs": self._logger.get_file_sizes()}
            self._state = checkpoint.copy_to_cpu(state)
            self._has_unsaved_state = True

    def _save_state(self) -> None:
        if self._state and self._has_unsaved_state:
            self._has_unsaved_state = False  # a failed save is not repeated on exit
            is_first_save = self._save_time is None
            checkpoint.save_checkpoint(self.directory, self._state, self._policy, rewrite_metadata=is_first_save)
            self._saved_step = self._state["collector"]["steps"]
        self._save_time = time.monotonic()

    def _finish(self, logger: Logger, succeeded: bool) -> None:
        try:
            self._save_state()
        finally:
            logger.close()
        if succeeded:
            self._write_report()
            print(f"Saved at step {self._saved_step}. Score it with eval.py {self.directory}")
        else:
            print(f"Saved at step {self._saved_step}. Continue with --resume {self.directory}", file=sys.stderr)

    def _write_report(self) -> None:
        from vldac_lib.reporting.html_report import write_report  # matplotlib is slow to import

        try:
            write_report([self.directory], self.directory / "report.html")
        except UsageError as error:  # the run itself is complete
            print(f"warning: {error}", file=sys.stderr)

"""Environments in worker processes, which are restarted if they crash or time out."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Self

from vldac_lib import env_worker
from vldac_lib.env_server import EnvLimits, EnvOptions, Request
from vldac_lib.envs import StepResult, get_registration
from vldac_lib.errors import RunError, UsageError
from vldac_lib.runtime import Runtime

MAX_CONSECUTIVE_FAILURES = 5  # of one environment name in one worker, with no episode of it finished in between
DEFAULT_MAX_EPISODE_STEPS = 1000  # for an environment that declares no limit
CLOSE_TIMEOUT_SECONDS = 2


class WorkerError(Exception):
    pass


def get_module_search_path(env_names: Iterable[str]) -> list[str]:
    """Return a worker's module search path: this process's, and the working directory for a `module:Id` name."""
    directories = [Path(entry).resolve() for entry in sys.path]
    if any(":" in name for name in env_names):
        directories.append(Path.cwd())
    package_directory = Path(__file__).resolve().parent
    is_checkout = (package_directory / "envs.py").is_symlink()
    if is_checkout:  # its root comes last, so that its `envs.py` does not shadow a user's module
        directories.sort(key=lambda directory: directory == package_directory.parent)
    return [str(directory) for directory in directories]


class Worker:
    def __init__(self, env_names: dict[int, str], options: EnvOptions) -> None:
        """Start a process for `env_names`, which maps environment indices to names."""
        self.env_names = env_names
        self.pipe, child_pipe = Pipe()
        variables = {"OMP_NUM_THREADS": "1", "PYGAME_HIDE_SUPPORT_PROMPT": "1", **os.environ}
        variables[env_worker.USER_PYTHONPATH_VARIABLE] = os.environ.get("PYTHONPATH", "")
        variables["PYTHONPATH"] = os.pathsep.join(get_module_search_path(env_names.values()))
        with child_pipe:
            self.process = subprocess.Popen(
                [sys.executable, "-P", env_worker.__file__, str(child_pipe.fileno())],
                pass_fds=[child_pipe.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,
                start_new_session=True,  # Ctrl-C does not reach it, and one kill reaches all of its children
                env=variables,
            )
        self.send((env_names, options))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            self.pipe.send(message)

    def receive(self, timeout_seconds: float) -> Any:
        try:
            if not self.pipe.poll(timeout_seconds):
                raise WorkerError(f"it gave no answer in {timeout_seconds:g} s (see --env-timeout).")
            response = self.pipe.recv()
        except (EOFError, OSError):
            self.kill()
            raise WorkerError(f"its process exited with status {self.process.returncode}.") from None
        if response.error:
            raise WorkerError(response.error)
        return response.value

    def wait_until_ready(self, min_timeout_seconds: float) -> dict[int, EnvLimits]:
        limits = {}
        for env_index, name in self.env_names.items():
            timeout_seconds = max(min_timeout_seconds, get_registration(name).startup_timeout_seconds)
            limits[env_index] = self.receive(timeout_seconds)
        return limits

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
        self.pipe.close()


class EnvPool:
    """This rank's share of `num_envs` environments. The constructor checks that each one starts and resets.

    Args:
        mixture: Environment names. Environment `i` is `mixture[i % len(mixture)]`.
        worker_count: Number of processes. None: one per core of this rank.
        timeout_seconds: Limit for one reset or step.
    """

    def __init__(
        self,
        mixture: Sequence[str],
        num_envs: int,
        worker_count: int | None,
        timeout_seconds: float,
        options: EnvOptions,
        runtime: Runtime,
    ) -> None:
        process_group = runtime.process_group
        self.mixture = tuple(mixture)
        self.num_envs = num_envs
        self.timeout_seconds = timeout_seconds
        self.options = options
        self.runtime = runtime
        self.env_indices = range(process_group.rank, num_envs, process_group.world_size)
        self.env_names = {env_index: mixture[env_index % len(mixture)] for env_index in self.env_indices}
        self.restart_count = 0
        self._failure_counts: Counter[tuple[int, str]] = Counter()  # by worker index and environment name

        worker_count = worker_count or max(1, _count_cores() // process_group.local_world_size)
        worker_count = min(worker_count, len(self.env_indices))
        self.workers = []
        for worker_index in range(worker_count):
            indices = self.env_indices[worker_index::worker_count]
            self.workers.append(Worker({env_index: self.env_names[env_index] for env_index in indices}, options))

        limits = self._wait_for_workers()
        self.max_episode_steps = {
            env_index: env_limits.max_episode_steps or DEFAULT_MAX_EPISODE_STEPS
            for env_index, env_limits in limits.items()
        }
        self.limits_by_name = {name: limits[env_index] for env_index, name in self.env_names.items()}

    def reset(self, seeds: Mapping[int, int]) -> dict[int, StepResult | None]:
        """Reset these environments in parallel. If a worker fails, all of its environments give None."""
        return self._send_requests(seeds)

    def step(self, actions: Mapping[int, str]) -> dict[int, StepResult | None]:
        """Step these environments in parallel. If a worker fails, all of its environments give None."""
        return self._send_requests(actions)

    def clear_failures(self, env_index: int) -> None:
        """Record that this environment finished an episode, and so is not permanently broken."""
        worker_index = self.env_indices.index(env_index) % len(self.workers)
        self._failure_counts[worker_index, self.env_names[env_index]] = 0

    def close(self) -> None:
        for worker in self.workers:
            worker.send(None)
        for worker in self.workers:
            with contextlib.suppress(OSError):
                worker.pipe.poll(CLOSE_TIMEOUT_SECONDS)
            worker.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for_workers(self) -> dict[int, EnvLimits]:
        limits: dict[int, EnvLimits] = {}
        try:
            for worker in self.workers:
                limits |= worker.wait_until_ready(self.timeout_seconds)
        except WorkerError as error:
            self.close()
            raise UsageError(f"the environment {','.join(self.mixture)} cannot start: {error}") from None
        except BaseException:  # such as an interrupt in a notebook, whose process lives on
            self.close()
            raise
        return limits

    def _send_requests(self, requests: Mapping[int, Request]) -> dict[int, StepResult | None]:
        with self.runtime.profiler.measure("simulator"):
            requests_by_worker = []
            for worker in self.workers:
                worker_requests = {index: requests[index] for index in worker.env_names if index in requests}
                requests_by_worker.append(worker_requests)
                if worker_requests:
                    worker.send(worker_requests)

            results: dict[int, StepResult | None] = {}
            for worker_index, worker_requests in enumerate(requests_by_worker):
                worker = self.workers[worker_index]
                try:
                    for env_index in worker_requests:
                        results[env_index] = worker.receive(self.timeout_seconds)
                except WorkerError as error:
                    results |= dict.fromkeys(worker.env_names)
                    self._restart_worker(worker_index, self.env_names[env_index], error)
            return results

    def _restart_worker(self, worker_index: int, env_name: str, error: WorkerError) -> None:
        failed_worker = self.workers[worker_index]
        failed_worker.kill()
        self._failure_counts[worker_index, env_name] += 1
        if self._failure_counts[worker_index, env_name] >= MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"the environment {env_name} failed {MAX_CONSECUTIVE_FAILURES} times in a row. The last time: {error}"
            )
        print(f"\nRestarting a worker of {env_name}: {error}", file=sys.stderr)
        self.restart_count += 1
        self.workers[worker_index] = Worker(failed_worker.env_names, self.options)
        try:
            self.workers[worker_index].wait_until_ready(self.timeout_seconds)
        except WorkerError as startup_error:
            self._restart_worker(worker_index, env_name, startup_error)


def _count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

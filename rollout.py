"""The episode loop, and the transitions that it yields. Training and evaluation both use it."""

import hashlib
import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from vldac_lib.env_pool import EnvPool
from vldac_lib.envs import EVAL_SEED_START, StepResult
from vldac_lib.errors import PromptTooLongError, UsageError
from vldac_lib.prompts import Prompt, PromptBuilder

SAMPLE_ENV_COUNT = 4  # in training, the episodes of this many environments record their frames
MAX_SAMPLE_FRAMES = 201
MAX_SAMPLE_FRAME_SIZE = 320  # pixels a side
MAX_CONSECUTIVE_OVERLONG_PROMPTS = 256

# Which frames an episode keeps. "sample": the first ones, reduced in size, for the report's viewer.
FrameRecording = Literal["none", "sample", "all"]


class Reply(Protocol):
    """An agent's output for one prompt: a sampler's `Completion`, or a `ScriptedReply`."""

    @property
    def text(self) -> str: ...


@dataclass(frozen=True)
class ScriptedReply:
    text: str


@dataclass(frozen=True, slots=True)
class Transition:
    """One reply and its consequences. After an invalid reply or a summary, the environment has not advanced."""

    env_index: int
    episode_index: int
    step_index: int  # within the episode
    observation: StepResult
    prompt: Prompt
    reply: str
    action: str | None  # None if the reply was invalid, and empty for a summary
    reward: float  # the environment's
    penalty: float  # for an invalid reply
    next_observation: StepResult
    done: bool  # the episode terminated or was truncated

    @property
    def terminated(self) -> bool:
        return self.next_observation.terminated


@dataclass
class Episode:
    """Only the last of its `transitions` holds images, so that its memory does not grow with the frame size."""

    env_name: str
    env_index: int
    index: int  # unique within a run
    seed: int
    started_at: int  # the collector's step count
    observation: StepResult  # the latest
    prompt: Prompt  # for that observation
    transitions: list[Transition] = field(default_factory=list)
    step_count: int = 0  # transitions other than summaries
    frame_recording: FrameRecording = "none"
    frames: list[np.ndarray | None] = field(default_factory=list)  # if recorded: the first, then one per transition
    has_overlong_prompt: bool = False  # it ended because its prompt exceeded the model's context

    def __post_init__(self) -> None:
        self._record_frame()

    @property
    def done(self) -> bool:
        return self.has_overlong_prompt or (bool(self.transitions) and self.transitions[-1].done)

    @property
    def env_transitions(self) -> list[Transition]:
        """The transitions other than summaries."""
        return [transition for transition in self.transitions if not transition.prompt.is_summary]

    @property
    def total_reward(self) -> float:
        """The sum of the environment's rewards, without penalties."""
        return sum(transition.reward for transition in self.transitions)

    def append_transition(self, transition: Transition, reply: Reply, prompt_builder: PromptBuilder) -> None:
        if self.transitions:
            self._drop_last_images()
        self.transitions.append(transition)
        if not transition.prompt.is_summary:
            self.step_count += 1
        self.observation = transition.next_observation
        self.prompt = prompt_builder.build_next_prompt(self.env_name, self.observation, self.transitions, reply)
        self._record_frame()

    def _drop_last_images(self) -> None:
        """Remove the images from the last transition. Parts that equal the previous transition's are shared."""
        last = self.transitions[-1]
        prompt = replace(last.prompt, images=(), history=())
        observation = replace(last.observation, image=None)
        next_observation = replace(last.next_observation, image=None)
        if len(self.transitions) > 1:
            previous = self.transitions[-2]
            observation = previous.next_observation
            prompt = previous.prompt if prompt == previous.prompt else prompt
        next_observation = observation if next_observation == observation else next_observation
        self.transitions[-1] = replace(last, prompt=prompt, observation=observation, next_observation=next_observation)

    def _record_frame(self) -> None:
        image = self.observation.image
        if self.frame_recording == "all":
            self.frames.append(image)
        elif self.frame_recording == "sample" and len(self.frames) < MAX_SAMPLE_FRAMES:
            if image is not None:
                stride = math.ceil(max(image.shape[:2]) / MAX_SAMPLE_FRAME_SIZE)
                image = image[::stride, ::stride].copy()
            self.frames.append(image)


# An agent returns one reply per episode, and samples each with that episode's generator.
Agent = Callable[[Sequence[Episode], Sequence[np.random.Generator]], Sequence[Reply]]


@dataclass(frozen=True)
class SamplerAgent:
    """An agent that passes each episode's prompt, and nothing else, to a `Sampler`."""

    sampler: Any

    def __call__(self, episodes: Sequence[Episode], rngs: Sequence[np.random.Generator]) -> Sequence[Reply]:
        return self.sampler.generate([episode.prompt for episode in episodes], rngs)

    @contextmanager
    def open(self) -> Iterator["SamplerAgent"]:
        """Yield this agent with its sampler ready, as evaluation during training needs it."""
        with self.sampler:
            yield self


class _CollectedStep(NamedTuple):
    transition: Transition
    reply: Reply
    next_prompt: Prompt


@dataclass(frozen=True)
class Rollout:
    """Training data. The first three fields have one entry per step, and each episode's steps are consecutive."""

    transitions: tuple[Transition, ...] = ()
    completions: tuple[Any, ...] = ()  # the agent's replies
    next_prompts: tuple[Prompt, ...] = ()
    finished_episodes: tuple[Episode, ...] = ()

    @classmethod
    def from_steps(cls, steps: Sequence[_CollectedStep], finished_episodes: Sequence[Episode]) -> "Rollout":
        transitions, completions, next_prompts = zip(*steps, strict=True)
        return cls(transitions, completions, next_prompts, tuple(finished_episodes))

    @property
    def terminated(self) -> list[bool]:
        return [transition.terminated for transition in self.transitions]

    @property
    def segment_ends(self) -> list[bool]:
        """Whether each step is its episode's last in this rollout: the episode ended, was cut off, or crashed."""
        indices = [transition.episode_index for transition in self.transitions]
        return [index != next_index for index, next_index in zip(indices, [*indices[1:], None], strict=True)]


def make_sampling_rng(run_seed: int, episode: Episode, in_group: bool = False) -> np.random.Generator:
    """Return the generator for an episode's next reply, which does not depend on the rest of the batch."""
    entropy = [run_seed, episode.seed, len(episode.transitions)]
    if in_group:  # the episodes of a group share their seed
        entropy.append(episode.index)
    return np.random.default_rng(entropy)


class Collector:
    """Runs `agent` in the environments of `env_pool`.

    Args:
        seed: Determines the training episodes and all sampling.
        invalid_penalty: The `penalty` of a transition whose reply names no admissible action.
        blind: Replace every frame with a black one.
        frame_recording: With "sample", only the first few environments record frames.
    """

    def __init__(
        self,
        env_pool: EnvPool,
        agent: Agent,
        prompt_builder: PromptBuilder,
        seed: int,
        invalid_penalty: float = 0.0,
        blind: bool = False,
        frame_recording: FrameRecording = "sample",
    ) -> None:
        self.env_pool = env_pool
        self.agent = agent
        self.prompt_builder = prompt_builder
        self.seed = seed
        self.invalid_penalty = invalid_penalty
        self.blind = blind
        self.frame_recording = frame_recording
        self.process_group = env_pool.runtime.process_group
        self.active_episodes: dict[int, Episode] = {}  # by environment index
        # Between rollouts, both counts include all ranks.
        self.episode_count = 0
        self.step_count = 0
        self.overlong_prompt_count = 0  # on this rank, since the start of the process
        self._consecutive_overlong_prompts = 0

    def collect_steps(self, step_count: int) -> Rollout:
        """Step every environment `step_count` times. Unfinished episodes continue in the next call."""
        initial_step_count = self.step_count
        steps: list[_CollectedStep] = []
        finished_episodes: list[Episode] = []
        iteration_count = 0
        while iteration_count < step_count or not steps:  # crashes may have discarded every step
            self._fill_idle_envs()
            new_steps, new_episodes = self._step_episodes()
            steps += new_steps
            finished_episodes += [episode for episode in new_episodes if episode.transitions]
            iteration_count += 1

        counts = self.process_group.all_gather((self.step_count - initial_step_count, self.episode_count))
        self.step_count = initial_step_count + sum(rank_steps for rank_steps, _ in counts)
        self.episode_count = max(rank_episodes for _, rank_episodes in counts)
        steps.sort(key=lambda step: step.transition.env_index)
        return Rollout.from_steps(steps, finished_episodes)

    def collect_groups(self, group_size: int, min_steps: int) -> Rollout:
        """Collect whole episodes, in groups of `group_size` that share a seed.

        Every environment runs one episode per round. Rounds repeat until the step count over all ranks is within
        half a round of `min_steps`. The steps are ordered like `finished_episodes`.
        """
        initial_step_count = self.step_count
        steps: list[_CollectedStep] = []
        finished_episodes: list[Episode] = []
        while True:
            step_count_before_round = self.step_count
            round_steps, round_episodes = self._collect_round(group_size)
            steps += round_steps
            finished_episodes += round_episodes

            counts = self.process_group.all_gather((self.step_count - step_count_before_round, len(finished_episodes)))
            round_step_count = sum(rank_steps for rank_steps, _ in counts)
            self.step_count = step_count_before_round + round_step_count
            every_rank_has_episodes = all(rank_episodes for _, rank_episodes in counts)
            if every_rank_has_episodes and self.step_count - initial_step_count + round_step_count / 2 >= min_steps:
                return Rollout.from_steps(steps, finished_episodes)

    def iterate_episodes(self, seeds: Sequence[int], recorded_seeds: Container[int] = ()) -> Iterator[Episode]:
        """Run one episode per seed, and yield each when it ends. An episode that a crash interrupts is repeated.

        The episodes of `recorded_seeds` record all their frames, whatever `frame_recording` is.
        """
        pending_indices = list(reversed(range(len(seeds))))
        started_indices: set[int] = set()
        while pending_indices or self.active_episodes:
            episode_starts = {}
            for env_index in self._get_idle_envs()[: len(pending_indices)]:
                episode_index = pending_indices.pop()
                started_indices.add(episode_index)
                episode_starts[env_index] = (episode_index, seeds[episode_index])
            self._start_episodes(episode_starts, recorded_seeds)
            _, finished_episodes = self._step_episodes()
            yield from finished_episodes

            active_indices = {episode.index for episode in self.active_episodes.values()}
            finished_indices = {episode.index for episode in finished_episodes}
            pending_indices += started_indices - active_indices - finished_indices
            started_indices = active_indices

    def _collect_round(self, group_size: int) -> tuple[list[_CollectedStep], list[Episode]]:
        episode_starts = {}
        for env_index in self.env_pool.env_indices:
            episode_index = self.episode_count + env_index
            episode_starts[env_index] = (episode_index, self._get_group_seed(episode_index, group_size))
        self._start_episodes(episode_starts)
        self.episode_count += self.env_pool.num_envs

        steps_by_env: dict[int, list[_CollectedStep]] = {env_index: [] for env_index in episode_starts}
        finished_episodes: list[Episode] = []
        while self.active_episodes:
            new_steps, new_episodes = self._step_episodes(in_group=True)
            for step in new_steps:
                steps_by_env[step.transition.env_index].append(step)
            finished_episodes += [episode for episode in new_episodes if episode.transitions]
        # An episode that a crash interrupted has no return, so its steps are dropped.
        return [step for episode in finished_episodes for step in steps_by_env[episode.env_index]], finished_episodes

    def _get_episode_seed(self, episode_index: int) -> int:
        return int(np.random.default_rng([self.seed, episode_index]).integers(EVAL_SEED_START))

    def _get_group_seed(self, episode_index: int, group_size: int) -> int:
        """Return the seed of the first episode in the group of `episode_index`."""
        # A mixture is interleaved, so the members of a group are `mixture_size` indices apart.
        mixture_size = len(self.env_pool.mixture)
        env_index = episode_index % self.env_pool.num_envs
        index_in_group = (env_index // mixture_size) % group_size
        return self._get_episode_seed(episode_index - index_in_group * mixture_size)

    def _get_idle_envs(self) -> list[int]:
        return [env_index for env_index in self.env_pool.env_indices if env_index not in self.active_episodes]

    def _fill_idle_envs(self) -> None:
        """Start the next training episodes. Their indices are interleaved over the ranks."""
        while idle_envs := self._get_idle_envs():
            episode_starts = {}
            for env_index in idle_envs:
                episode_index = self.episode_count + self.process_group.rank
                self.episode_count += self.process_group.world_size
                episode_starts[env_index] = (episode_index, self._get_episode_seed(episode_index))
            self._start_episodes(episode_starts)

    def _start_episodes(
        self, episode_starts: Mapping[int, tuple[int, int]], recorded_seeds: Container[int] = ()
    ) -> None:
        """Reset environments. `episode_starts` maps an environment index to an episode index and a seed."""
        seeds = {env_index: seed for env_index, (_, seed) in episode_starts.items()}
        for env_index, observation in self._accept_results(self.env_pool.reset(seeds)).items():
            episode_index, seed = episode_starts[env_index]
            env_name = self.env_pool.env_names[env_index]
            prompt = self.prompt_builder.build_first_prompt(env_name, observation)
            is_unsampled = self.frame_recording == "sample" and env_index >= SAMPLE_ENV_COUNT
            frame_recording: FrameRecording = "none" if is_unsampled else self.frame_recording
            self.active_episodes[env_index] = Episode(
                env_name=env_name,
                env_index=env_index,
                index=episode_index,
                seed=seed,
                started_at=self.step_count,
                observation=observation,
                prompt=prompt,
                frame_recording="all" if seed in recorded_seeds else frame_recording,
            )

    def _step_episodes(self, in_group: bool = False) -> tuple[list[_CollectedStep], list[Episode]]:
        """Get and apply one reply in each active episode. Return the steps, and the episodes that they finished."""
        finished_episodes = []
        while True:
            episodes = [self.active_episodes[env_index] for env_index in sorted(self.active_episodes)]
            try:
                replies = self._get_replies(episodes, in_group)
                break
            except PromptTooLongError as error:
                finished_episodes.append(self._end_overlong_episode(episodes, error))
        self.step_count += sum(not episode.prompt.is_summary for episode in episodes)

        steps = []
        for episode in self._apply_replies(replies):
            steps.append(_CollectedStep(episode.transitions[-1], replies[episode.env_index], episode.prompt))
            if episode.done:
                self.env_pool.clear_failures(episode.env_index)
                finished_episodes.append(self.active_episodes.pop(episode.env_index))
        return steps, finished_episodes

    def _get_replies(self, episodes: Sequence[Episode], in_group: bool) -> dict[int, Reply]:
        if not episodes:
            return {}
        rngs = [make_sampling_rng(self.seed, episode, in_group) for episode in episodes]
        replies = {}
        for episode, reply in zip(episodes, self.agent(episodes, rngs), strict=True):
            if getattr(reply, "source_prompt", episode.prompt) is not episode.prompt:
                raise UsageError(
                    "the agent changed a prompt, which evaluation could not reproduce. "
                    "Change prompts in the script's make_prompt_builder."
                )
            replies[episode.env_index] = reply
        self._consecutive_overlong_prompts = 0
        return replies

    def _end_overlong_episode(self, episodes: Sequence[Episode], error: PromptTooLongError) -> Episode:
        """Truncate the episode whose prompt `error` names. If hardly any prompt fits, raise `error` instead."""
        episode = next((episode for episode in episodes if episode.prompt is error.prompt), None)
        if episode is None:
            raise error
        if not episode.transitions:
            self._consecutive_overlong_prompts += 1
        if self._consecutive_overlong_prompts >= MAX_CONSECUTIVE_OVERLONG_PROMPTS:
            raise error
        if self.overlong_prompt_count == 0:
            print(f"\nwarning: an episode ends as a failure where {error}", file=sys.stderr)
        self.overlong_prompt_count += 1
        episode.has_overlong_prompt = True
        return self.active_episodes.pop(episode.env_index)

    def _apply_replies(self, replies: Mapping[int, Reply]) -> list[Episode]:
        """Append one transition per reply, by environment index. Return the episodes that no crash interrupted."""
        actions = {}
        for env_index, reply in replies.items():
            actions[env_index] = parse_reply(self.prompt_builder, self.active_episodes[env_index], reply)
        valid_actions = {env_index: action for env_index, action in actions.items() if action}
        results = self._accept_results(self.env_pool.step(valid_actions))

        episodes = [self.active_episodes[env_index] for env_index in replies if env_index in self.active_episodes]
        for episode in episodes:
            reply = replies[episode.env_index]
            action = actions[episode.env_index]
            transition = make_transition(episode, reply, action, results.get(episode.env_index))
            is_last_step = episode.step_count + 1 >= self.env_pool.max_episode_steps[episode.env_index]
            if is_last_step and not episode.prompt.is_summary:
                transition = replace(transition, done=True)
            if action is None:
                transition = replace(transition, penalty=self.invalid_penalty)
            episode.append_transition(transition, reply, self.prompt_builder)
        return episodes

    def _accept_results(self, results: Mapping[int, StepResult | None]) -> dict[int, StepResult]:
        """Drop the episodes of failed workers, and return the other results as the agent may see them."""
        accepted = {}
        for env_index, result in results.items():
            if result is None:
                self.active_episodes.pop(env_index, None)
            else:
                accepted[env_index] = result.with_black_image() if self.blind else result
        return accepted

    def state_dict(self) -> dict[str, Any]:
        """A seed determines an episode, so its index and its replies replace the simulator's state."""
        saved_episodes = []
        for env_index, episode in self.active_episodes.items():
            replies = [transition.reply for transition in episode.transitions]
            saved_episode = (episode.index, episode.started_at, replies, _hash_prompt(episode.prompt))
            saved_episodes.append((env_index, saved_episode))
        return {
            "started": self.episode_count,
            "steps": self.step_count,
            "restarts": sum(self.process_group.all_gather(self.env_pool.restart_count)),
            "playing": dict(self.process_group.gather_items(saved_episodes)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the unfinished episodes. Any that does not arrive at its saved prompt is dropped."""
        self.episode_count = state["started"]
        self.step_count = state["steps"]
        self.env_pool.restart_count = state["restarts"] if self.process_group.is_main else 0
        saved_episodes = {}
        for env_index, saved_fields in state["playing"].items():
            if env_index in self.env_pool.env_indices:
                saved_episodes[env_index] = _SavedEpisode(*saved_fields)
        self._replay_episodes(saved_episodes)

        for env_index, episode in list(self.active_episodes.items()):
            episode.started_at = saved_episodes[env_index].started_at
            if episode.done or _hash_prompt(episode.prompt) != saved_episodes[env_index].prompt_hash:
                del self.active_episodes[env_index]
        if lost_count := len(saved_episodes) - len(self.active_episodes):
            print(f"{lost_count} episodes did not replay from their seeds; new ones replace them.", file=sys.stderr)

    def _replay_episodes(self, saved_episodes: Mapping[int, "_SavedEpisode"]) -> None:
        episode_starts = {}
        for env_index, saved in saved_episodes.items():
            episode_starts[env_index] = (saved.episode_index, self._get_episode_seed(saved.episode_index))
        self._start_episodes(episode_starts)
        for step_index in range(max((len(saved.replies) for saved in saved_episodes.values()), default=0)):
            replies = {}
            for env_index, episode in self.active_episodes.items():
                saved_replies = saved_episodes[env_index].replies
                if step_index < len(saved_replies) and not episode.done:
                    replies[env_index] = ScriptedReply(saved_replies[step_index])
            self._apply_replies(replies)


class _SavedEpisode(NamedTuple):
    episode_index: int
    started_at: int
    replies: list[str]
    prompt_hash: str


def parse_reply(prompt_builder: PromptBuilder, episode: Episode, reply: Reply) -> str | None:
    """Return the action of a reply to the episode's current prompt: None if invalid, and empty for a summary."""
    if episode.prompt.is_summary:
        return ""
    return prompt_builder.reply_format.parse_action(reply.text, episode.observation.actions)


def make_transition(episode: Episode, reply: Reply, action: str | None, result: StepResult | None) -> Transition:
    """Return the episode's next transition. `result` is None if the environment was not stepped."""
    next_observation = result or episode.observation
    return Transition(
        env_index=episode.env_index,
        episode_index=episode.index,
        step_index=len(episode.transitions),
        observation=episode.observation,
        prompt=episode.prompt,
        reply=reply.text,
        action=action,
        reward=result.reward if result else 0.0,
        penalty=0.0,
        next_observation=next_observation,
        done=next_observation.terminated or next_observation.truncated,
    )


def _hash_prompt(prompt: Prompt) -> str:
    parts = [prompt.instruction.encode(), prompt.text.encode(), *(image.tobytes() for image in prompt.images)]
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).hexdigest()

"""The vLLM sampler: an engine in this process, on the trainer's GPU, which sleeps while the trainer trains.

vLLM supplies logits, and a logits processor forces the tokens that `sample_tokens` selects from them. vLLM's own
constraints cannot express the reply formats, and its own sampling would not report the entropy.
"""

import gc
import importlib.metadata
import importlib.util
import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vldac_lib.errors import RunError, get_first_line
from vldac_lib.logprob_gap import LogprobGapLimit
from vldac_lib.model import families
from vldac_lib.model.backend import select_logits
from vldac_lib.model.backend_check import make_probe_prompts
from vldac_lib.model.batch import Completion, TokenBatch, pad_rows
from vldac_lib.model.lora import REFERENCE_ADAPTER
from vldac_lib.model.packing import embed_tokens
from vldac_lib.model.policy import Policy
from vldac_lib.prompts import Prompt
from vldac_lib.samplers import SampledToken, SequenceState, sample_tokens, start_sequences

REQUIRED_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the logits processor needs this and the next
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
DEFAULT_VARIABLES = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
LOOPBACK_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SUPPORTED_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
ACTIVATION_BYTES = 4 * 2**30  # reserved for the activations of the engine and the trainer while sampling
CACHE_TOKENS_PER_ENV = 2048
MIN_CACHE_TOKENS = 8192

# How the engine gets frames: as pixels, or the trainer's cached features as embeddings or with Qwen's patch grids.
ImageInput = Literal["pixels", "embeddings", "grids"]


class VllmUnavailableError(Exception):
    """vLLM cannot sample this policy."""


def is_vllm_available(policy: Policy) -> bool:
    return policy.device.type == "cuda" and importlib.util.find_spec("vllm") is not None


def compute_kv_cache_bytes(model: Any, requested_tokens: int, free_bytes: float) -> int:
    """Return the size of a KV cache for `requested_tokens` more than the minimum, as far as `free_bytes` allow."""
    text_config = model.config.get_text_config()
    head_count = getattr(text_config, "num_key_value_heads", None) or text_config.num_attention_heads
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    bytes_per_token = 2 * text_config.num_hidden_layers * head_count * head_size * model.dtype.itemsize
    fixed_bytes = model.get_memory_footprint() + ACTIVATION_BYTES
    required_bytes = fixed_bytes + MIN_CACHE_TOKENS * bytes_per_token
    if required_bytes > free_bytes:
        raise VllmUnavailableError(
            f"it needs {required_bytes / 2**30:.1f} GiB beside the trainer, and {free_bytes / 2**30:.1f} are free"
        )
    return int(min(free_bytes - fixed_bytes, bytes_per_token * (MIN_CACHE_TOKENS + requested_tokens)))


def _select_image_input(policy: Policy) -> ImageInput:
    model_type = policy.model.config.model_type
    has_cached_features = bool(policy.encode_prompts(make_probe_prompts()[:1])[0].images)
    if not has_cached_features or model_type in families.BIDIRECTIONAL_IMAGE_MODELS:
        return "pixels"
    if not families.has_multimodal_positions(policy.model):
        return "embeddings"
    return "grids" if model_type.startswith("qwen") else "pixels"


def _force_tokens(logits: Tensor, tokens: Sequence[SampledToken]) -> Tensor:
    """Return logits on which greedy decoding takes `tokens`."""
    token_ids = torch.tensor([[token.token_id] for token in tokens], device=logits.device)
    return torch.full_like(logits, -torch.inf).scatter_(1, token_ids, 0)


class VllmSampler:
    """A `Sampler`. The constructor starts the engine and checks it, or raises `VllmUnavailableError` on all ranks.

    Args:
        num_envs: The number of prompts per call, over all ranks.
        max_images: The largest number of images in a prompt.
        max_dialogue_tokens: The length of a dialogue, or None if prompts have no history.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        num_envs: int,
        max_images: int,
        max_dialogue_tokens: int | None,
        gap_limit: LogprobGapLimit,
        greedy: bool = False,
    ) -> None:
        self.policy = policy
        self.num_envs = num_envs
        self.max_images = max_images
        self.max_dialogue_tokens = max_dialogue_tokens
        self.gap_limit = gap_limit
        self.greedy = greedy
        self.process_group = policy.runtime.process_group
        self.image_input = _select_image_input(policy)
        self.llm: Any = None
        self.lora_request: Any = None
        self._engine_options: dict[str, Any] = {}
        self._ids = itertools.count(1)  # of requests and adapters; none is used twice
        self._states: dict[str, SequenceState] = {}  # by request id, like the next
        self._selected_tokens: dict[str, SampledToken] = {}
        self._start_engine()

    def __enter__(self) -> Self:
        """Only the adapter is transferred. vLLM caches weights by its id and prefixes by its name, so both are new."""
        from vllm.lora.request import LoRARequest

        torch.cuda.empty_cache()
        self.llm.wake_up()
        adapter_id = next(self._ids)
        self._adapter_directory = tempfile.TemporaryDirectory()
        self.policy.lora.peft_model.save_pretrained(self._adapter_directory.name, save_embedding_layers=False)
        self.lora_request = LoRARequest(f"adapter-{adapter_id}", adapter_id, self._adapter_directory.name)
        self.llm.llm_engine.add_lora(self.lora_request)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._adapter_directory.cleanup()
        if exception_info[0] is None:  # after an error, requests may still be running
            self.llm.llm_engine.remove_lora(self.lora_request.lora_int_id)
            self.llm.sleep(level=1)  # moves the weights to host memory, and drops all caches

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator]) -> list[Completion]:
        with self.policy.runtime.profiler.measure("sampling"):
            states = start_sequences(self.policy, prompts, rngs)
            self._add_requests(states)
            while self._states:
                self._step_engine()
            return [state.to_completion() for state in states]

    def force_sampled_tokens(self, request_ids: Sequence[str], logits: Tensor) -> Tensor:
        """Select the next token of each request from its row of `logits`, and return logits that force it."""
        states = [self._states[request_id] for request_id in request_ids]
        tokens = sample_tokens(self.policy, states, logits, select_logits, self.greedy)
        self._selected_tokens.update(zip(request_ids, tokens, strict=True))
        return _force_tokens(logits, tokens)

    def _start_engine(self) -> None:
        for stage in (self._configure_engine, self._build_engine, self._check_engine):
            reason = None
            try:
                stage()
            except Exception as error:  # vLLM has no one exception for what it cannot do
                message = get_first_line(error).rstrip(".")
                reason = message if isinstance(error, VllmUnavailableError) else f"{type(error).__name__}: {message}"
            if reasons := [rank_reason for rank_reason in self.process_group.all_gather(reason) if rank_reason]:
                self._release_engine()
                raise VllmUnavailableError(reasons[0])

    def _release_engine(self) -> None:
        if self.llm and not self.llm.llm_engine.is_sleeping():
            self.llm.sleep(level=2)
        self.llm = None
        gc.collect()
        torch.cuda.empty_cache()

    def _configure_engine(self) -> None:
        lora_rank = self.policy.lora.options.rank
        if lora_rank > SUPPORTED_LORA_RANKS[-1]:
            raise VllmUnavailableError(f"--lora-rank is {lora_rank}, and it takes at most {SUPPORTED_LORA_RANKS[-1]}")
        is_single_process = self.process_group.world_size == 1
        default_variables = DEFAULT_VARIABLES | (LOOPBACK_VARIABLES if is_single_process else {})
        os.environ.update({**default_variables, **os.environ, **REQUIRED_VARIABLES})
        if not importlib.util.find_spec("vllm.v1.sample.logits_processor"):
            raise VllmUnavailableError(
                f"vllm {importlib.metadata.version('vllm')} lacks the interface that vldac uses; "
                "install the version of its vllm extra"
            )

        self._engine_options = self._get_image_options() | self._get_memory_options()
        self._engine_options["max_lora_rank"] = min(rank for rank in SUPPORTED_LORA_RANKS if rank >= lora_rank)
        if not is_single_process:
            self._engine_options["distributed_executor_backend"] = "external_launcher"

    def _get_image_options(self) -> dict[str, Any]:
        max_images = max(self.max_images, *(len(prompt.images) for prompt in make_probe_prompts()))
        uses_embeddings = self.image_input == "embeddings"
        options: dict[str, Any] = {
            "limit_mm_per_prompt": {"image": 0 if uses_embeddings else max_images, "video": 0, "audio": 0},
            "enable_prompt_embeds": uses_embeddings,
            "enable_mm_embeds": self.image_input == "grids",
        }
        image_processor = self.policy.processor.image_processor
        if self.image_input == "pixels" and hasattr(image_processor, "merge_size"):
            options["mm_processor_kwargs"] = {"size": dict(image_processor.size)}
        return options

    def _get_memory_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        free_bytes = math.inf
        if self.policy.device.type == "cuda":
            torch.cuda.empty_cache()
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            options["gpu_memory_utilization"] = 0.9 * free_bytes / total_bytes  # only compared with what is free
        tokens_per_env = self.max_dialogue_tokens or CACHE_TOKENS_PER_ENV
        requested_tokens = tokens_per_env * self.num_envs // self.process_group.world_size
        options["kv_cache_memory_bytes"] = compute_kv_cache_bytes(self.policy.model, requested_tokens, free_bytes)
        return options

    def _build_engine(self) -> None:
        import vllm

        model = self.policy.model
        with torch.random.fork_rng(devices=[]):  # the engine seeds torch
            self.llm = vllm.LLM(
                model.name_or_path,
                dtype=str(model.dtype).removeprefix("torch."),
                generation_config="vllm",
                max_model_len=-1,  # as much of the model's context as the cache holds
                max_num_seqs=self.num_envs,
                enforce_eager=model.device.type == "cpu",
                enable_prefix_caching=True,
                enable_sleep_mode=model.device.type == "cuda",
                enable_lora=True,
                logits_processors=[_make_logits_processor_class(self)],
                async_scheduling=False,  # each token's mask depends on the previous token
                skip_mm_profiling=True,
                **self._engine_options,
            )
        self.llm.sleep(level=1)

    @torch.no_grad()
    def _check_engine(self) -> None:
        """vLLM ignores an adapter whose keys it does not know, and a new adapter has no effect that would show it."""
        prompts = make_probe_prompts()
        with self.policy.lora.use_random_weights():
            with self:
                completions = self.generate(prompts, [np.random.default_rng(seed) for seed in range(len(prompts))])
            batch = TokenBatch.from_completions(completions, self.policy.device)
            logprobs = self.policy.compute_logprobs(batch).logprobs
            ref_logprobs = self.policy.compute_logprobs(batch, REFERENCE_ADAPTER).logprobs
        sampler_logprobs = pad_rows([completion.logprobs for completion in completions], self.policy.device)
        gaps = (logprobs - sampler_logprobs).abs()[batch.loss_mask]
        if violation := self.gap_limit.describe_violation(gaps):
            raise VllmUnavailableError(f"under a test adapter, its and the trainer's {violation}")
        limit = (logprobs - ref_logprobs).abs()[batch.loss_mask].mean() / 3
        if gaps.mean() > limit:
            raise VllmUnavailableError(
                f"it failed the LoRA check: under a test adapter, the mean logprob gap to the trainer is "
                f"{gaps.mean():.3g}, above the limit of {limit:.3g}"
            )

    def _add_requests(self, states: Sequence[SequenceState]) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine = self.llm.llm_engine
        if max(len(state.prompt) + state.num_computed_tokens for state in states) >= engine.model_config.max_model_len:
            raise self._make_length_error()
        self._states = {str(next(self._ids)): state for state in states if not state.is_finished}
        engine_prompts = self.llm.renderer.render_cmpl([self._make_prompt(state) for state in self._states.values()])
        for request_id, engine_prompt in zip(self._states, engine_prompts, strict=True):
            sampling_params = SamplingParams(
                temperature=0,
                max_tokens=None,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                extra_args={"request_id": request_id},
            )
            engine.add_request(request_id, engine_prompt, sampling_params, lora_request=self.lora_request)

    def _step_engine(self) -> None:
        finished_ids = []
        for output in self.llm.llm_engine.step():
            state = self._states[output.request_id]
            # A token counts once the engine emits it, because it also asks for one in the middle of a long prompt.
            if output.outputs[0].token_ids:
                state.advance(self._selected_tokens.pop(output.request_id))
            if state.is_finished:
                finished_ids.append(output.request_id)
                del self._states[output.request_id]
            elif output.finished:
                raise self._make_length_error()
        self.llm.llm_engine.abort_request(finished_ids)

    def _make_length_error(self) -> RunError:
        limit = self.llm.llm_engine.model_config.max_model_len
        return RunError(
            f"a prompt and its reply exceed the {limit} tokens of vLLM's cache. Use --sampler transformers."
        )

    def _make_prompt(self, state: SequenceState) -> dict[str, Any]:
        prompt = state.prompt
        if self.image_input == "embeddings":
            input_ids = torch.cat([prompt.input_ids, prompt.input_ids.new_tensor(state.completion_ids)])
            embeddings, _ = embed_tokens(self.policy.model, input_ids.to(self.policy.device), prompt.images)
            return {"prompt_embeds": embeddings.cpu()}

        # vLLM expands each image placeholder itself, even one that is already expanded.
        chat_template = self.policy.chat_template
        token_ids: list[int] = []
        texts = chat_template.render_messages(prompt.source)
        for message, text in zip(prompt.source.get_messages(), texts, strict=True):
            token_ids += chat_template.get_preceding_ids(message)
            token_ids += chat_template.encode(text)
        engine_prompt: dict[str, Any] = {"prompt_token_ids": token_ids + state.completion_ids}
        if prompt.source.all_images:
            engine_prompt["multi_modal_data"] = {"image": self._make_image_data(state)}
        return engine_prompt

    def _make_image_data(self, state: SequenceState) -> Any:
        if self.image_input == "pixels":
            return [Image.fromarray(image) for image in state.prompt.source.all_images]
        return {
            "image_embeds": torch.cat([image.features for image in state.prompt.images]).cpu(),
            "image_grid_thw": torch.stack([image.grid for image in state.prompt.images if image.grid is not None]),
        }


def _make_logits_processor_class(sampler: VllmSampler) -> type:
    from vllm.v1.sample.logits_processor import LogitsProcessor, process_dict_updates

    class TokenForcingProcessor(LogitsProcessor):
        def __init__(self, *_: Any) -> None:
            self.request_ids: dict[int, str] = {}  # by row of the engine's batch

        def is_argmax_invariant(self) -> bool:
            return False

        def update_state(self, batch_update: Any) -> None:
            process_dict_updates(
                self.request_ids, batch_update, lambda params, *_: (params.extra_args or {}).get("request_id")
            )

        def apply(self, logits: Tensor) -> Tensor:
            if rows := list(self.request_ids):
                logits[rows] = sampler.force_sampled_tokens(list(self.request_ids.values()), logits[rows])
            return logits

    return TokenForcingProcessor

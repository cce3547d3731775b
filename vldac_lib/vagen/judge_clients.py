"""Access to the LLM judge's model: at an OpenAI-compatible endpoint, or in this process."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit

from vldac_lib.errors import UsageError, report_load_errors
from vldac_lib.model.chat_template import make_escaper

API_KEY_VARIABLE = "JUDGE_API_KEY"
MAX_CONCURRENT_REQUESTS = 16
MAX_RETRIES = 3
LOCAL_BATCH_SIZE = 16
CONFIGURATION_ERROR_STATUSES = (400, 401, 403, 404, 422)
INVALID_REQUEST_STATUSES = (400, 422)
REASONING_EFFORTS = ("none", "minimal", "low")  # tried in this order; each model accepts only some
MAX_REASONING_TOKENS = 2048  # added to the answer's limit for a model whose thinking cannot be disabled
CONNECTION_CHECK_TOKENS = 256  # enough to reach the </think> of a model whose chat template opens the block

Chat = list[dict[str, str]]  # messages with a role and a content


class ChatClient(Protocol):
    def generate(self, chats: list[Chat], max_tokens: int) -> list[str | None]:
        """Return the answer to each chat, greedy if the model allows it, or None where the request failed."""


def check_judge_url(url: str) -> None:
    """Refuse a URL that may contain a secret, which the run would save. So the message does not quote it."""
    if "@" in url or "?" in url or not re.match(r"https?://[^/]", url):
        raise UsageError(
            f"--judge-url must be http(s)://HOST/PATH, with no password or query. Put a key in ${API_KEY_VARIABLE}."
        )


@dataclass(frozen=True)
class RequestOptions:
    """The optional parameters of a request. No endpoint publishes which it accepts, so they follow its errors."""

    sends_template_kwargs: bool = True
    sends_temperature: bool = True
    token_limit_name: str = "max_tokens"
    reasoning_efforts: tuple[str, ...] = ()  # those not yet rejected; the first is sent
    reasoning_tokens: int = 0

    def build_parameters(self, max_tokens: int) -> dict[str, Any]:
        parameters: dict[str, Any] = {self.token_limit_name: max_tokens + self.reasoning_tokens}
        if self.sends_template_kwargs:
            parameters["chat_template_kwargs"] = {"enable_thinking": False}
        if self.sends_temperature:
            parameters["temperature"] = 0
        if self.reasoning_efforts:
            parameters["reasoning_effort"] = self.reasoning_efforts[0]
        return parameters

    def adapt_to_error(self, error_text: str) -> "RequestOptions | None":
        """Return the options to try after an invalid request, or None if no parameter is left to change."""
        if self.token_limit_name == "max_tokens" and "max_completion_tokens" in error_text:  # OpenAI's reasoning models
            return replace(
                self,
                token_limit_name="max_completion_tokens",
                reasoning_efforts=REASONING_EFFORTS,
                reasoning_tokens=MAX_REASONING_TOKENS,
            )
        if self.sends_temperature and "temperature" in error_text:
            return replace(self, sends_temperature=False)
        if self.reasoning_efforts and re.search("reasoning.effort", error_text):
            return replace(self, reasoning_efforts=self.reasoning_efforts[1:])
        if self.sends_template_kwargs:  # an error for an unknown parameter may not name it
            return replace(self, sends_template_kwargs=False)
        return None


def has_reasoning(response: Any) -> bool:
    """Return whether the unvalidated chat completion `response` spent tokens on thinking."""
    try:
        choice = response.choices[0]
        content = choice.message.content or ""
        if "<think>" in content or "</think>" in content:
            return True
        if not content and choice.finish_reason == "length":
            return True
        if getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None):
            return True
        return bool(response.usage.completion_tokens_details.reasoning_tokens)
    except (LookupError, AttributeError, TypeError):
        return False


class EndpointClient:
    """A `ChatClient` for `model_name` at `url`. The constructor asks one question to check the settings."""

    def __init__(self, model_name: str, url: str, timeout_seconds: float) -> None:
        try:
            import openai
        except ImportError:
            raise UsageError("--judge-url needs the openai package: install vldac's judge extra.") from None
        check_judge_url(url)
        self.model_name = model_name
        self.url = url
        self._options = RequestOptions()

        # By default, the client would send the OpenAI key and account of the environment variables to any host.
        api_key = os.environ.get(API_KEY_VARIABLE)
        headers: dict[str, Any] = {}
        if urlsplit(url).hostname == "api.openai.com":
            api_key = api_key or os.environ.get("OPENAI_API_KEY")
        else:
            headers = {"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()}
        self._client = openai.OpenAI(
            base_url=url,
            api_key=api_key or "none",
            timeout=timeout_seconds,
            max_retries=MAX_RETRIES,
            default_headers=headers,
        )
        self._check_connection()

    def generate(self, chats: list[Chat], max_tokens: int) -> list[str | None]:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
            return list(executor.map(partial(self._get_answer, max_tokens=max_tokens), chats))

    def _send_request(self, chat: Any, max_tokens: int) -> Any:
        """Return the response. Changed options are kept for later requests only once they have succeeded."""
        import openai

        initial_options = self._options
        options = initial_options
        while True:
            try:
                response = self._client.chat.completions.create(
                    model=self.model_name, messages=chat, extra_body=options.build_parameters(max_tokens)
                )
            except openai.APIStatusError as error:
                adapted_options = options.adapt_to_error(str(error))
                if error.status_code not in INVALID_REQUEST_STATUSES or adapted_options is None:
                    raise
                options = adapted_options
                continue
            if options.reasoning_tokens == 0 and has_reasoning(response):
                options = replace(options, reasoning_tokens=MAX_REASONING_TOKENS)
                continue
            if options != initial_options:
                self._options = options
            return response

    def _get_answer(self, chat: Chat, max_tokens: int) -> str | None:
        import openai

        try:
            answer = self._send_request(chat, max_tokens).choices[0].message.content
        except (openai.OpenAIError, ValueError, LookupError, AttributeError, TypeError):  # responses are unvalidated
            return None
        if not isinstance(answer, str):
            return None
        return answer.rpartition("</think>")[2]  # a server without a reasoning parser leaves the thinking in

    def _check_connection(self) -> None:
        """Raise `UsageError` if the settings are wrong. A timeout or a rate limit may be transient, and passes."""
        import openai

        try:
            self._send_request([{"role": "user", "content": "Say yes."}], CONNECTION_CHECK_TOKENS)
        except (openai.OpenAIError, ValueError) as error:  # its text may quote the key, so it is not shown
            status = getattr(error, "status_code", None)
            if status in CONFIGURATION_ERROR_STATUSES:
                problem = f"answers with status {status}"
            elif type(error) is openai.APIConnectionError:  # APITimeoutError is a subclass
                problem = "cannot be reached"
            else:
                return
            raise UsageError(
                f"the judge at {self.url} {problem}. Check --judge-url, --judge-model and ${API_KEY_VARIABLE}."
            ) from None


class LocalClient:
    """A `ChatClient` that loads `model_name` with transformers."""

    def __init__(self, model_name: str, device: str) -> None:
        import transformers

        from vldac_lib.linear import freeze_and_enable_cpu_kernels
        from vldac_lib.model.families import resolve_device

        device = resolve_device(device)
        dtype = "float32" if device == "cpu" else "auto"
        with report_load_errors("--judge-model", model_name):
            pipeline = transformers.pipeline(
                "text-generation", model_name, device=device, dtype=dtype, trust_remote_code=False
            )
        self._pipeline: Any = pipeline
        tokenizer: Any = pipeline.tokenizer
        if not tokenizer.chat_template:
            raise UsageError(f"--judge-model {model_name} has no chat template; name an instruction-tuned model.")
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._tokenizer = tokenizer
        self._escape_control_tokens = make_escaper(map(str, tokenizer.added_tokens_decoder.values()))
        freeze_and_enable_cpu_kernels(pipeline.model)

    def generate(self, chats: list[Chat], max_tokens: int) -> list[str | None]:
        texts = self._tokenizer.apply_chat_template(
            [self._escape_chat(chat) for chat in chats],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
        )
        outputs = self._pipeline(
            texts,
            batch_size=LOCAL_BATCH_SIZE,
            return_full_text=False,
            do_sample=False,
            max_new_tokens=max_tokens,
            add_special_tokens=False,
        )
        return [output[0]["generated_text"] for output in outputs]

    def _escape_chat(self, chat: Chat) -> Chat:
        return [{**message, "content": self._escape_control_tokens(message["content"])} for message in chat]

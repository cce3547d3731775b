"""A proxy in front of the model's server. It records failed requests, which harnesses score as wrong answers."""

import base64
import http.client
import io
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from PIL import Image

from vldac_lib.harnesses.server import HOST, Engine, get_vllm_context_length, send_request

# Replaces the checkpoint's sampling defaults, most of which make `transformers serve` ignore a request's temperature.
NEUTRAL_GENERATION_CONFIG = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
MAX_RECORDED_ERROR_BYTES = 300
HEARTBEAT_SECONDS = 60.0
INTERIM_RESPONSE = b"HTTP/1.1 100 Continue\r\n\r\n"

Message = dict[str, Any]


def make_black_image_url(data_url: str) -> str:
    """Return the data URL of a black image that has the size, and so the token count, of the one in `data_url`."""
    image_bytes = base64.b64decode(data_url.partition(",")[2])
    size = Image.open(io.BytesIO(image_bytes)).size
    png_file = io.BytesIO()
    Image.new("RGB", size).save(png_file, "png")
    return "data:image/png;base64," + base64.b64encode(png_file.getvalue()).decode()


def merge_repeated_roles(messages: list[Message]) -> list[Message]:
    """Return `messages` with consecutive ones of the same role joined, and a blank line between their texts.

    BALROG's `client.alternate_roles` leaves the texts in separate parts, which templates join with no separator.
    """
    merged_messages: list[Message] = []
    for message in messages:
        if not merged_messages or merged_messages[-1]["role"] != message["role"]:
            merged_messages.append(message)
            continue
        earlier_parts = _get_content_parts(merged_messages[-1])
        later_parts = _get_content_parts(message)
        if earlier_parts and later_parts and earlier_parts[-1]["type"] == later_parts[0]["type"] == "text":
            joined_text = earlier_parts.pop()["text"] + "\n\n" + later_parts.pop(0)["text"]
            earlier_parts.append({"type": "text", "text": joined_text})
        merged_messages[-1] = {**message, "content": earlier_parts + later_parts}
    return merged_messages


def _get_content_parts(message: Message) -> list[dict[str, Any]]:
    if isinstance(message["content"], str):
        return [{"type": "text", "text": message["content"]}]
    return list(message["content"])


class RecordingProxy(ThreadingHTTPServer):
    """Serves `url` on a background thread until it is closed, and forwards chat completions to `upstream_port`.

    Args:
        model_name: Replaces the model that each request names.
        blind: Replace every image with a black one.

    Attributes:
        image_counts: The number of images in each successful request.
        failures: A description of each failed request.
    """

    def __init__(self, upstream_port: int, model_name: str, engine: Engine, blind: bool) -> None:
        super().__init__((HOST, 0), _RequestHandler)
        self.upstream_port = upstream_port
        self.model_name = model_name
        self.engine = engine
        self.blind = blind
        self.url = f"http://{HOST}:{self.server_port}/v1"
        self.image_counts: list[int] = []
        self.failures: list[str] = []
        self._accepts_repeated_roles = False  # until the server has answered such a request
        self._requires_alternating_roles = False
        self._context_length: int | None = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def forward_request(self, path: str, body: dict[str, Any]) -> tuple[int, bytes]:
        """Return the upstream response's status and content. `body` is modified in place."""
        content_parts = []
        for message in body["messages"]:
            if isinstance(message["content"], list):
                content_parts += message["content"]
        images = [part["image_url"] for part in content_parts if part["type"] == "image_url"]

        if self.blind:
            if any(part["type"] not in ("text", "image_url") for part in content_parts):
                raise ValueError("only images can be blanked; have the harness send videos as frames")
            for image in images:
                image["url"] = make_black_image_url(image["url"])
        if self.engine == "transformers":
            body["generation_config"] = json.dumps(NEUTRAL_GENERATION_CONFIG)
        else:
            self._limit_max_tokens(body)
        body["model"] = self.model_name
        # Training runs without thinking, and many tasks allow too few tokens to finish a <think> block.
        body["chat_template_kwargs"] = {"enable_thinking": False, **(body.get("chat_template_kwargs") or {})}

        status, content = self._send_chat(path, body)
        if status == HTTPStatus.OK:
            self.image_counts.append(len(images))
        return status, content

    def _limit_max_tokens(self, body: dict[str, Any]) -> None:
        """vLLM rejects a limit above the context length, such as BALROG's 8,192, and fits any other to the prompt."""
        if self._context_length is None:
            self._context_length = get_vllm_context_length(self.upstream_port)
        for name in ("max_tokens", "max_completion_tokens"):
            if body.get(name) is not None:
                body[name] = min(body[name], self._context_length)

    def _send_chat(self, path: str, body: dict[str, Any]) -> tuple[int, bytes]:
        """Send the messages unchanged, unless the chat template rejects repeated roles, as Gemma 3's does."""
        merged_messages = merge_repeated_roles(body["messages"])
        if len(merged_messages) == len(body["messages"]):
            return send_request(self.upstream_port, path, body)
        if not self._requires_alternating_roles:
            status, content = send_request(self.upstream_port, path, body)
            if status == HTTPStatus.OK:
                self._accepts_repeated_roles = True
            if self._accepts_repeated_roles:
                return status, content
        status, content = send_request(self.upstream_port, path, {**body, "messages": merged_messages})
        if status == HTTPStatus.OK:
            self._requires_alternating_roles = True
        return status, content

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: RecordingProxy

    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with self._send_heartbeats():
                status, content = self.server.forward_request(self.path, body)
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            status = HTTPStatus.BAD_GATEWAY.value
            content = json.dumps({"error": {"message": repr(error)}}).encode()
        if status != HTTPStatus.OK:
            self.server.failures.append(f"{status} {content[:MAX_RECORDED_ERROR_BYTES]!r}")

        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        except OSError:
            self.server.failures.append("the harness closed the connection before the response")

    @contextmanager
    def _send_heartbeats(self) -> Iterator[None]:
        """Send interim responses during the block. Each restarts the client's read timeout.

        BALROG does not pass `client.timeout` to its OpenAI client, whose default is 600 seconds.
        """
        finished = threading.Event()

        def send_until_finished() -> None:
            with suppress(OSError):  # the final response reports a closed connection
                while not finished.wait(HEARTBEAT_SECONDS):
                    self.wfile.write(INTERIM_RESPONSE)

        thread = threading.Thread(target=send_until_finished, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    def log_message(self, *_: Any) -> None:
        """Do not print a line per request."""

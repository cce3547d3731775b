"""The endpoint judge against mocks of servers that accept different parameters, and of models that think."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vldac_lib.errors import UsageError
from vldac_lib.vagen.judge_clients import EndpointClient

CHAT = [{"role": "user", "content": "Is the door open?"}]
THINKING_TOKENS = 100


class MockEndpointHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        parameters = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        del parameters["model"], parameters["messages"]
        self.server.requests.append(parameters)
        status, content = self.server.respond(parameters)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.001")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


def make_answer(content, finish_reason="stop", **message_fields):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content, **message_fields}}]}


def make_error(message, status=400):
    return status, {"error": {"message": message}}


def respond_as_hybrid_model(parameters):
    if parameters.get("chat_template_kwargs") == {"enable_thinking": False}:
        return make_answer("yes")
    return make_answer("Let me think", "length")


def respond_as_strict_server(parameters):
    return make_error("Invalid request.", 422) if "chat_template_kwargs" in parameters else make_answer("yes")


def respond_as_openai_reasoning_model(parameters):
    if "chat_template_kwargs" in parameters:
        return make_error("Unrecognized request argument supplied: chat_template_kwargs")
    if "max_tokens" in parameters:
        return make_error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "temperature" in parameters:
        return make_error("Unsupported value: 'temperature' does not support 0 with this model.")
    if parameters.get("reasoning_effort") == "none":
        return make_error("Unsupported value: 'reasoning_effort' does not support 'none' with this model.")
    return make_answer("yes") if parameters["max_completion_tokens"] > THINKING_TOKENS else make_answer("", "length")


def respond_with_parsed_thinking(parameters):
    if parameters["max_tokens"] > THINKING_TOKENS:
        return make_answer("yes", reasoning="Let me think.")
    return make_answer(None, "length", reasoning="Let me")


def respond_with_inline_thinking(parameters):
    if parameters["max_tokens"] > THINKING_TOKENS:
        return make_answer("Let me think.</think>yes")
    return make_answer("Let me", "length")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockEndpointHandler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


DEFAULT_PARAMETERS = {"max_tokens": 8, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("respond", "expected_parameters"),
    [
        (respond_as_hybrid_model, DEFAULT_PARAMETERS),
        (respond_as_strict_server, {"max_tokens": 8, "temperature": 0}),
        (respond_as_openai_reasoning_model, {"max_completion_tokens": 2056, "reasoning_effort": "minimal"}),
        (respond_with_parsed_thinking, {**DEFAULT_PARAMETERS, "max_tokens": 2056}),
        (respond_with_inline_thinking, {**DEFAULT_PARAMETERS, "max_tokens": 2056}),
    ],
)
def test_a_question_takes_one_request_with_the_accepted_parameters(respond, expected_parameters, server):
    server.respond = respond
    client = EndpointClient("judge", server.url, 30)
    server.requests.clear()
    assert client.generate([CHAT], max_tokens=8) == ["yes"]
    assert server.requests == [expected_parameters]


def test_parameters_are_adapted_later_if_the_connection_check_is_rate_limited(server):
    server.respond = lambda _: make_error("Rate limit reached.", 429)
    client = EndpointClient("judge", server.url, 30)
    server.respond = respond_as_openai_reasoning_model
    assert client.generate([CHAT] * 4, max_tokens=8) == ["yes"] * 4


def test_a_rejected_question_does_not_change_later_requests(server):
    server.respond = respond_as_hybrid_model
    client = EndpointClient("judge", server.url, 30)
    server.respond = lambda _: make_error("The prompt is too long.")
    assert client.generate([CHAT], max_tokens=8) == [None]
    server.respond = respond_as_hybrid_model
    assert client.generate([CHAT], max_tokens=8) == ["yes"]


def test_an_endpoint_that_rejects_every_request_is_a_usage_error(server):
    server.respond = lambda _: make_error("Invalid temperature, max_completion_tokens or reasoning_effort.")
    with pytest.raises(UsageError, match="status 400"):
        EndpointClient("judge", server.url, 30)

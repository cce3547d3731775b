"""What the proxy changes in a harness's requests, against a mock of `vllm serve`."""

import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from vldac_lib.harnesses import proxy as proxy_module
from vldac_lib.harnesses.proxy import RecordingProxy, merge_repeated_roles

CONTEXT_LENGTH = 4096
BALROG_MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "PLAY!"}]},
    {"role": "user", "content": [{"type": "text", "text": "Current Observation:"}]},
]
MERGED_MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "PLAY!\n\nCurrent Observation:"}]}]


class MockVllmHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(200, {"data": [{"max_model_len": CONTEXT_LENGTH}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        time.sleep(self.server.delay_seconds)
        roles = [message["role"] for message in body["messages"]]
        has_repeated_roles = any(first == second for first, second in itertools.pairwise(roles))
        if body["max_tokens"] > CONTEXT_LENGTH:
            self.send_json(400, {"error": {"message": "max_tokens cannot be greater than max_model_len"}})
        elif has_repeated_roles and self.server.rejects_repeated_roles:
            self.send_json(400, {"error": {"message": "Conversation roles must alternate"}})
        else:
            self.send_json(200, {"choices": [{"message": {"content": "north"}}]})

    def send_json(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockVllmHandler) as server:
        server.bodies = []
        server.delay_seconds = 0
        server.rejects_repeated_roles = False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(server):
    with RecordingProxy(server.server_port, "model", "vllm", blind=False) as proxy:
        yield proxy


def request_action(proxy, max_tokens=16, **options):
    with openai.OpenAI(base_url=proxy.url, api_key="none", max_retries=0) as client:
        response = client.chat.completions.create(model="m", messages=BALROG_MESSAGES, max_tokens=max_tokens, **options)
    return response.choices[0].message.content


def test_thinking_is_disabled_unless_the_harness_enables_it(server, proxy):
    request_action(proxy)
    request_action(proxy, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert [body["chat_template_kwargs"]["enable_thinking"] for body in server.bodies] == [False, True]


def test_max_tokens_is_limited_to_the_context_length(server, proxy):
    request_action(proxy, max_tokens=8192)
    request_action(proxy, max_tokens=16)
    assert [body["max_tokens"] for body in server.bodies] == [CONTEXT_LENGTH, 16]


def test_repeated_roles_are_merged_for_a_template_that_rejects_them(server, proxy):
    server.rejects_repeated_roles = True
    assert [request_action(proxy), request_action(proxy)] == ["north", "north"]
    assert [body["messages"] for body in server.bodies] == [BALROG_MESSAGES, MERGED_MESSAGES, MERGED_MESSAGES]
    assert proxy.failures == []


def test_a_later_failure_does_not_change_the_prompt_format(server, proxy):
    request_action(proxy)
    server.rejects_repeated_roles = True
    with pytest.raises(openai.BadRequestError):
        request_action(proxy)
    assert [body["messages"] for body in server.bodies] == [BALROG_MESSAGES, BALROG_MESSAGES]
    assert len(proxy.failures) == 1


def test_merging_keeps_images_and_other_roles():
    image_part = {"type": "image_url", "image_url": {"url": "data:"}}
    reply = {"role": "assistant", "content": "north"}
    messages = [{"role": "user", "content": "PLAY!"}, {"role": "user", "content": [image_part]}, reply]
    expected_parts = [{"type": "text", "text": "PLAY!"}, image_part]
    assert merge_repeated_roles(messages) == [{"role": "user", "content": expected_parts}, reply]


def test_a_reply_may_take_longer_than_the_clients_timeout(server, proxy, monkeypatch):
    monkeypatch.setattr(proxy_module, "HEARTBEAT_SECONDS", 0.05)
    server.delay_seconds = 1.5
    assert request_action(proxy, timeout=1) == "north"
    assert proxy.failures == []

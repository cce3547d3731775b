"""The model's server, and the proxy between it and a harness."""

import numpy as np
import openai
import pytest
from helpers import make_image, make_openai_messages

from vldac_lib.errors import RunError
from vldac_lib.harnesses.proxy import RecordingProxy
from vldac_lib.harnesses.runner import run_harness_command
from vldac_lib.harnesses.server import send_request, serve_model

WHITE_IMAGE = np.full((24, 32, 3), 255, np.uint8)
BLACK_IMAGE = np.zeros_like(WHITE_IMAGE)


def request_completion(proxy, messages, temperature=0.0):
    client = openai.OpenAI(base_url=proxy.url, api_key="none", max_retries=0)
    response = client.chat.completions.create(model="any", messages=messages, max_tokens=12, temperature=temperature)
    return response.choices[0].message.content


def describe_image(proxy, image, temperature=0.0):
    return request_completion(proxy, make_openai_messages(image), temperature)


def test_the_proxy_blanks_images_honors_the_temperature_and_records_failures(make_random_model, tmp_path):
    model = make_random_model("qwen2_vl")
    log_path = tmp_path / "log"
    with (
        serve_model(model, "float32", "transformers", log_path) as port,
        RecordingProxy(port, model, "transformers", blind=False) as proxy,
        RecordingProxy(port, model, "transformers", blind=True) as blind_proxy,
    ):
        black_reply = describe_image(proxy, BLACK_IMAGE)
        assert describe_image(proxy, WHITE_IMAGE) != black_reply
        assert describe_image(blind_proxy, WHITE_IMAGE) == black_reply
        assert describe_image(blind_proxy, make_image(0)) == black_reply
        assert blind_proxy.image_counts == [1, 1]
        assert blind_proxy.failures == []

        # The checkpoint's own default is top-k 1, which would make these equal.
        assert describe_image(proxy, WHITE_IMAGE, 1.0) != describe_image(proxy, WHITE_IMAGE, 1.0)

        with pytest.raises(openai.APIStatusError):
            request_completion(blind_proxy, [{"role": "user", "content": [{"type": "video_url"}]}])
        with pytest.raises(RunError, match="only images can be blanked"):
            run_harness_command(["sleep", "600"], log_path, blind_proxy, None)

    with pytest.raises(OSError):  # the server has stopped
        send_request(port, "/health")

"""The SVG environment: the renderer's isolation and limits, the reward, and the images in SVG_DATA."""

import http.server
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import make_mixed_prompts, make_tiny_config, make_tiny_policy, sample_completions
from PIL import Image

from vldac_lib.envs import EVAL_SEED_START, make_env
from vldac_lib.errors import UsageError
from vldac_lib.simulators.svg.dataset import load_target_image
from vldac_lib.simulators.svg.embedding import load_dreamsim_encoder
from vldac_lib.simulators.svg.env import MAX_SVG_LENGTH, SUCCESS_THRESHOLD
from vldac_lib.simulators.svg.renderer import render_svg, sanitize_svg
from vldac_lib.vagen.config import DialogueConfig

HALF_RED_SVG = "<svg viewBox='0 0 10 10'><rect width='5' height='10' fill='red'/></svg>"
NAMESPACES = "xmlns='http://www.w3.org/2000/svg' xmlns:xlink='http://www.w3.org/1999/xlink'"
BLACK = (0, 0, 0)
RED = (255, 0, 0)
WHITE = (255, 255, 255)
EXIF_ORIENTATION_TAG = 0x112
EXIF_ROTATED_180 = 3


def get_colors(image):
    return {color for _, color in image.getcolors(2**24)}


@pytest.fixture
def svg_data(tmp_path, monkeypatch):
    """Set SVG_DATA to a directory of 12 different SVG files."""
    for index in range(12):
        source = HALF_RED_SVG.replace("width='5'", f"width='{1 + index * 0.7}'")
        (tmp_path / f"icon{index}.svg").write_text(source)
    monkeypatch.setenv("SVG_DATA", str(tmp_path))


@pytest.fixture
def recording_server():
    """A local HTTP server that records the paths that it is asked for."""
    requested_paths = []

    class RecordingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/", requested_paths=requested_paths)
        server.shutdown()


# The renderer


@pytest.mark.parametrize(
    "root_attributes", ["viewBox='0 0 10 10' width='1e9' height='3'", f"{NAMESPACES} width='10px' height='10'"]
)
def test_drawing_of_any_size_fills_the_image(root_attributes):
    source = HALF_RED_SVG.replace("viewBox='0 0 10 10'", root_attributes)

    pixels = np.array(render_svg(source))

    assert pixels.shape == (224, 224, 3)
    assert (pixels[:, :112] == RED).all()
    assert (pixels[:, 112:] == WHITE).all()


def test_text_is_rendered():
    image = render_svg("<svg><text y='50' font-size='40'>Hi</text></svg>")
    assert BLACK in get_colors(image)


def test_internal_references_are_rendered():
    definitions = "<defs><rect id='a' width='50' height='50' fill='red'/></defs>"
    image = render_svg(f"<svg {NAMESPACES}>{definitions}<use xlink:href='#a'/></svg>")
    assert RED in get_colors(image)


def test_renderer_reads_no_file_or_url(tmp_path, monkeypatch, recording_server):
    monkeypatch.chdir(tmp_path)
    for name in ("secret.png", "#secret.png"):
        Image.new("RGB", (8, 8), "red").save(name)
    (tmp_path / "secret.svg").write_text(sanitize_svg(HALF_RED_SVG).replace("<rect", "<rect id='a'"))

    size = "width='100' height='100'"
    for reference in (tmp_path / "secret.png", "#secret.png", "secret.svg#a", recording_server.url):
        source = (
            f"<svg {NAMESPACES}>"
            f"<image href='{reference}' {size}/>"
            f"<image xlink:href='{reference}' {size}/>"
            f"<use href='{reference}'/>"
            f"<style>@import url({reference});</style>"
            f"<filter id='f'><feImage href='{reference}'/></filter>"
            f"<rect {size} fill='white' filter='url(#f)'/>"
            "</svg>"
        )
        assert get_colors(render_svg(source)) == {WHITE}

    external_entity = f"<!DOCTYPE svg [<!ENTITY x SYSTEM '{tmp_path}/secret.svg'>]><svg>&x;</svg>"
    assert render_svg(external_entity) is None
    assert not recording_server.requested_paths


def test_drawing_that_exceeds_the_cpu_limit_is_not_rendered():
    slow_filter = "<filter id='f'><feTurbulence baseFrequency='1' numOctaves='1000000000'/></filter>"
    assert render_svg(f"<svg>{slow_filter}<rect width='100' height='100' filter='url(#f)'/></svg>") is None


def test_deeply_nested_drawing_is_not_rendered():
    assert render_svg("<svg>" + "<g>" * 5000 + "</g>" * 5000 + "</svg>") is None


# Rewards


def test_return_is_the_similarity_of_the_last_drawing():
    env = make_env("svg").unwrapped
    first_observation, _ = env.reset(seed=3)

    malformed_svg = "<svg><rect</svg>"
    oversized_svg = HALF_RED_SVG.replace("<rect", " " * MAX_SVG_LENGTH + "<rect")
    for invalid_action in (malformed_svg, oversized_svg):
        _, reward, terminated, _, _ = env.step(invalid_action)
        assert reward == 0
        assert not terminated

    observation, first_reward, terminated, _, _ = env.step(f"Here it is: {env.random_action()} Good?")
    assert 0.5 < first_reward < SUCCESS_THRESHOLD
    assert not terminated
    assert observation["text"].endswith("</svg>")
    target_pixels = observation["image"][:, :224]
    drawing_pixels = observation["image"][:, 228:]
    assert (target_pixels == first_observation["image"][:, :224]).all()
    assert drawing_pixels.std() > 1

    _, second_reward, terminated, _, info = env.step("<svg></svg>")
    assert terminated
    assert not info["success"]
    assert first_reward + second_reward == pytest.approx(env.similarity)
    assert env.similarity < 0.6


def test_expert_drawing_has_similarity_one_and_ends_the_episode():
    env = make_env("svg").unwrapped
    env.reset(seed=3)

    _, reward, terminated, _, _ = env.step(env.expert_action())

    assert reward == pytest.approx(1, abs=1e-5)
    assert terminated


def test_dreamsim_encoder_uses_the_package_interface(tmp_path, monkeypatch):
    """DreamSim's weights are not available in CI, so a fake model returns the image's mean color."""

    def preprocess_image(image):
        return torch.tensor(np.array(image))[None] / 255

    def load_fake_dreamsim(pretrained=True, device="cuda", cache_dir="./models"):
        assert device == "cpu"
        assert cache_dir.startswith(str(tmp_path))
        model = SimpleNamespace(embed=lambda pixels: pixels.mean((1, 2)))
        return model, preprocess_image

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "dreamsim", SimpleNamespace(dreamsim=load_fake_dreamsim))

    encode_image = load_dreamsim_encoder()

    assert encode_image(render_svg(HALF_RED_SVG)).tolist() == [1, 0.5, 0.5]


# SVG_DATA


def test_files_are_split_by_name_and_each_held_out_file_is_used_once(svg_data):
    env = make_env("svg").unwrapped

    def get_target_name(seed):
        _, info = env.reset(seed=seed)
        return info["state"]["target"]

    eval_names = [get_target_name(EVAL_SEED_START + index) for index in range(env.held_out_tasks)]
    train_names = {get_target_name(seed) for seed in range(20)}

    assert len(set(eval_names)) == len(eval_names) > 0
    assert len(train_names) > 4
    assert train_names.isdisjoint(eval_names)
    *_, info = env.step(env.expert_action())
    assert info["success"]


def test_encodings_transparency_and_exif_rotation_load_as_the_same_image(tmp_path):
    expected = np.array(render_svg(HALF_RED_SVG))

    prolog = '<?xml version="1.0"?>\r\n<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd">\r\n'
    (tmp_path / "prolog.SVG").write_text(prolog + HALF_RED_SVG, "utf-8-sig")
    (tmp_path / "utf16.svg").write_text(HALF_RED_SVG, "utf-16")

    all_red = expected * [1, 0, 0]
    alpha = 255 - expected[..., 1]  # transparent where the expected image is white
    Image.fromarray(np.dstack([all_red, alpha]).astype(np.uint8)).save(tmp_path / "transparent.png")

    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATED_180
    Image.fromarray(expected).rotate(180).save(tmp_path / "rotated.png", exif=exif)

    for path in tmp_path.iterdir():
        assert (np.array(load_target_image(path)) == expected).all(), path


def test_16_bit_grayscale_is_scaled_to_8_bits(tmp_path):
    path = tmp_path / "gray.png"
    Image.fromarray(np.full((9, 9), 128 * 256, np.uint16)).save(path)
    assert get_colors(load_target_image(path)) == {(128, 128, 128)}


@pytest.mark.parametrize("name", ["broken.svg", "broken.png"])
def test_corrupt_file_error_names_the_file(tmp_path, name):
    (tmp_path / name).write_text("<svg")
    with pytest.raises(UsageError, match=f"cannot load .*{name}"):
        load_target_image(tmp_path / name)


def test_empty_directory_error_gives_the_image_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("SVG_DATA", str(tmp_path))
    with pytest.raises(UsageError, match="0 training images and 0 held-out images"):
        make_env("svg")


# Configuration


@pytest.mark.parametrize(
    ("env_name", "package", "message"),
    [("svg-dreamsim", "dreamsim", r"\[svg,dreamsim\]"), ("svg", "resvg_py", r'pip install "\.\[svg\]"')],
)
def test_missing_package_error_names_the_extra(monkeypatch, env_name, package, message):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=message):
        make_env(env_name)


def test_mixture_uses_the_largest_max_answer_tokens():
    assert make_tiny_config(env="svg,spatial,sokoban").max_answer_tokens == 750


@pytest.mark.parametrize(
    ("settings", "expected_length"),
    [({}, 12), ({"reply": "thoughts"}, 12 + 2), ({"reply": "thoughts", "format": "free-think"}, 12 + 2)],
)
def test_free_text_action_has_its_own_token_limit(smolvlm, settings, expected_length):
    policy = make_tiny_policy(
        smolvlm, config_class=DialogueConfig, max_reply_tokens=2, max_answer_tokens=12, **settings
    )
    lengths = []
    for seed in range(3):
        for completion in sample_completions(policy, make_mixed_prompts(None), seed):
            lengths.append(len(completion.sampled_indices))
    assert max(lengths) == expected_length

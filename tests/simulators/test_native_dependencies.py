"""Environments with optional packages or native libraries: their start-up errors, and sharing a worker."""

import os

import pytest
from helpers import make_tiny_config, start_script

from vldac_lib import make_env_pool


@pytest.mark.parametrize(("env_name", "package"), [("primitive-skill", "sapien"), ("navigation", "ai2thor")])
def test_missing_package_error_names_the_extra(env_name, package, tmp_path):
    (tmp_path / f"{package}.py").write_text(f"raise ImportError('No module named {package}')")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}

    process = start_script("eval.py", "--policy", "random", "--env", env_name, env=variables)
    _, stderr = process.communicate()

    assert process.returncode == 2
    assert f'pip install ".[{env_name}]"' in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_missing_vulkan_driver_error_names_lavapipe():
    variables = os.environ | {"VK_ICD_FILENAMES": "/none.json"}

    process = start_script("eval.py", "--policy", "random", "--env", "primitive-skill", "--num-envs", 1, env=variables)
    _, stderr = process.communicate()

    assert process.returncode == 2
    assert "conda-forge mesa-lavapipe" in stderr


@pytest.mark.slow
@pytest.mark.parametrize("env_name", ["primitive-skill", "svg"])
def test_env_with_native_libraries_shares_a_worker_with_miniworld(env_name):
    config = make_tiny_config(env=f"spatial,{env_name}", num_envs=2)
    with make_env_pool(config, scripted_policy="expert") as pool:
        results = pool.reset({0: 0, 1: 0})
        pool.step({1: results[1].scripted_action})

        results = pool.reset({0: 1, 1: 1})
        for result in results.values():
            assert result.image.std() > 10
        assert pool.restart_count == 0

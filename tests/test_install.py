"""vldac installed from a wheel, an sdist or a git URL, and used in a directory with its own envs.py and config.py."""

import json
import os
import shutil
import site
import subprocess
import venv

import pytest
from fork_examples import read_python_blocks, write_example_fork
from helpers import ROOT, count_logged_updates, make_tiny_config, write_settings_file

from vldac_lib import checkpoint
from vldac_lib.run_directory import read_script_record

USER_ENVS_MODULE = """
import gymnasium as gym

import config

gym.register("Mine-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=config.MAX_STEPS)
"""


def run_program(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=variables, check=True, stdout=subprocess.PIPE).stdout


def copy_checkout(directory):
    """Copy the working tree into a new repository."""
    ignored = shutil.ignore_patterns(".*", "runs", "results", "fixtures", "__pycache__")
    shutil.copytree(ROOT, directory, symlinks=True, ignore=ignored)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run_program("git", *arguments.split(), cwd=directory)
    return directory


def install_package(source, directory):
    """Install vldac from `source` into a new virtual environment, and return its bin directory."""
    checkout = copy_checkout(directory / "checkout")
    venv.create(directory / "venv", with_pip=True)
    pip = directory / "venv/bin/pip"
    (site_packages,) = directory.glob("venv/lib/*/site-packages")
    requirement = f"git+file://{checkout}"
    if source == "wheel":
        run_program(pip, "wheel", "-q", "--no-deps", "-w", directory, checkout)
        (requirement,) = directory.glob("*.whl")
    elif source == "sdist":
        run_program(pip, "install", "-q", "hatchling")
        run_program(pip.with_name("hatchling"), "build", "-t", "sdist", "-d", directory, cwd=checkout)
        (requirement,) = directory.glob("*.tar.gz")

    names_before = set(os.listdir(site_packages))
    run_program(pip, "install", "-q", "--no-deps", requirement)
    new_names = set(os.listdir(site_packages)) - names_before - {"__pycache__"}
    assert {name.partition("-")[0] for name in new_names} == {"vldac.py", "vldac_lib", "vldac"}
    # The dependencies are not installed twice. A .pth file does not bring along the editable install among them.
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(checkout)
    return pip.parent


@pytest.mark.parametrize(
    "source", ["wheel", pytest.param("git", marks=pytest.mark.slow), pytest.param("sdist", marks=pytest.mark.slow)]
)
def test_the_command_the_api_and_a_fork_work_outside_the_checkout(source, smolvlm, tmp_path):
    bin_directory = install_package(source, tmp_path)
    command = bin_directory / "vldac"
    python = bin_directory / "python"
    project = tmp_path / "project"
    project.mkdir()
    (project / "envs.py").write_text(USER_ENVS_MODULE)
    (project / "config.py").write_text("MAX_STEPS = 5\n")

    run_program(command, "--env", "miniworld", "--config", "smoke", cwd=project)
    (run_directory,) = project.glob("runs/*")
    assert all(weight.any() for weight in checkpoint.load_adapter(run_directory).values())
    assert read_script_record(run_directory).label == "vldac"

    (project / "example.py").write_text(read_python_blocks("api.md")[0])
    success_rate, success = run_program(python, "example.py", cwd=project).split()[-2:]
    assert 0 <= float(success_rate) <= 1 and success in (b"True", b"False")

    fork_path = write_example_fork("history", project)
    settings_path = write_settings_file(make_tiny_config(smolvlm, env="envs:Mine-v0", total_steps=32), project)
    run_program(python, fork_path, "--config", settings_path, "--out", "fork", cwd=project)
    run_program(python, fork_path, "--resume", "fork", "--total-steps", 48, cwd=project)
    assert count_logged_updates(project / "fork") == 3
    output = run_program(command, "eval", "fork", "--script", fork_path, "--episodes", 2, "--json", cwd=project)
    result = json.loads(output)
    assert (result["episodes"], result["step"], result["max_episode_steps"]) == (2, 48, 5)

"""requirements.txt, the wheel and each script's header for uv must state the same requirements."""

import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import stica_ocvrl
import stica_safety_gym

ROOT = Path(__file__).parents[1]
CONFIGURATION = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = CONFIGURATION["project"]


def read_script_header(script):
    block = re.search(r"^# /// script\n(.*?)^# ///", Path(script.__file__).read_text("utf-8"), re.M | re.S)[1]
    return tomllib.loads(re.sub(r"^# ", "", block, flags=re.M))


def test_every_installation_method_requires_the_same_packages():
    required = set(
        re.findall(
            r"^(?!pytest|matplotlib|submitit|hypothesis|wandb|minigrid|gymnasium-robotics)\w\S*",
            (ROOT / "requirements.txt").read_text(),
            re.M,
        )
    )
    safety, ocvrl = read_script_header(stica_safety_gym), read_script_header(stica_ocvrl)
    safety_requirements = safety["tool"]["uv"]["dependency-metadata"][0]["requires-dist"]
    assert required == set(PROJECT["dependencies"]) == {*ocvrl["dependencies"], *safety_requirements}
    assert safety["dependencies"] == [*ocvrl["dependencies"], "safety-gymnasium==1.0.0"]


@pytest.mark.parametrize("script", [stica_safety_gym, stica_ocvrl])
def test_every_file_states_the_same_versions(script):
    major, minor = PROJECT["requires-python"].removeprefix(">=").split(".")
    assert PROJECT["version"] == script.VERSION
    assert read_script_header(script)["requires-python"] == PROJECT["requires-python"]
    assert CONFIGURATION["tool"]["ruff"]["target-version"] == f"py{major}{minor}"
    assert f"sys.version_info < ({major}, {minor})" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("command", PROJECT["scripts"])
def test_a_command_shows_a_user_error_without_a_traceback(command, monkeypatch):
    entry_point = PROJECT["scripts"][command]
    for package, directory in CONFIGURATION["tool"]["setuptools"]["package-dir"].items():
        entry_point = entry_point.replace(package, directory)
    monkeypatch.setattr("sys.argv", [command, "--preset", "huge"])
    with pytest.raises(SystemExit, match="error: --preset"):
        pkgutil.resolve_name(entry_point)()

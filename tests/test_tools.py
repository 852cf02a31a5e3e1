"""The command line of every tool."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMANDS = sorted(
    path.stem for path in ROOT.glob("tools/*.py") if re.search("tyro.cli|argparse", path.read_text("utf-8"))
)
BAD_ARGUMENTS = [
    "plot --out a.png",
    "plot missing",
    "plot checkout/results/tasks --out a.json",
    "table extra",
    "compare missing",
    "diagnose missing",
    "export missing exported",
    "race --env-id ObjectGoal --minutes 0 --results mine",
    "bench --num-envs 0",
]
protected_directories = []


def refuse_writes(event, arguments):
    is_write = event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if protected_directories and is_write and not isinstance(arguments[0], int):
        path = Path(os.fsdecode(arguments[0])).absolute()
        if any(map(path.is_relative_to, protected_directories)):
            pytest.fail(f"the tool writes {path}")


sys.addaudithook(refuse_writes)  # a hook cannot be removed, so it acts only while `protected_directories` is filled


@pytest.fixture
def run_tool(tmp_path, monkeypatch):
    """Returns the tool's exit code. A write to the checkout or to the working directory fails the test."""
    (tmp_path / "checkout").symlink_to(ROOT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(name, *argv):
        monkeypatch.setattr(sys, "argv", [name, *argv])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(ROOT / f"tools/{name}.py"), run_name="__main__")
        return exit_info.value.code

    protected_directories.extend([ROOT, tmp_path])
    yield run
    protected_directories.clear()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_prints_the_usage_and_writes_no_file(name, run_tool, capsys):
    assert run_tool(name, "--help") == 0 and "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("command", [*(f"{name} --no-such-flag" for name in COMMANDS), *BAD_ARGUMENTS])
def test_a_bad_argument_is_refused_and_writes_no_file(command, run_tool):
    assert run_tool(*command.split())

"""What a run records of its code, which code may open it, and which code opening it executes."""

import hashlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import TINY, read_result, train_run

import stica_ocvrl as stica

pytestmark = pytest.mark.usefixtures("working_directory")
ROOT = Path(stica.__file__).parent


def run_script(*argv):
    return subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True)


def test_the_documented_variant_trains_with_its_flag_and_keeps_its_code():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "ablations/README.md").read_text("utf-8"), re.S)
    shutil.copy(stica.__file__, ".")
    Path("mine.py").write_text(code, "utf-8")
    process = run_script("mine.py", *TINY.split(), "--eval-every", "80", "--leak", "0.5")
    assert process.returncode == 0, process.stderr
    (run,) = Path("runs").glob("*__mine__*")
    result = read_result(run)
    assert (result["variant"], result["args"]["leak"]) == ("mine", 0.5)
    (entry,) = result["code"]
    assert (run / entry["directory"] / "mine.py").read_text("utf-8") == code
    assert entry["files"] == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path().glob("*.py")}
    with pytest.raises(stica.UserError, match=r"another script \(mine"):
        stica.main(["--resume", str(run)])

    Path("mine.py").write_text(code.replace("args.leak", "0"), "utf-8")
    assert "other code, in mine.py" in run_script("mine.py", "--resume", run).stderr
    run_script("mine.py", "--resume", run, "--allow-code-change", "--total-timesteps", "82")
    assert [entry["step"] for entry in read_result(run)["code"]] == [0, 80]
    assert len(list(run.glob("code/*/mine.py"))) == 2


def test_each_resume_that_trains_records_its_own_command_and_threads(monkeypatch):
    run = train_run("--total-timesteps", "1", "--threads", "2")
    first_command = read_result(run)["command"]
    commands = [["--resume", str(run), "--total-timesteps", steps, "--threads", "1"] for steps in ("2", "3", "3")]
    for argv in commands:
        monkeypatch.setattr(sys, "argv", ["stica_ocvrl.py", *argv])
        stica.main(argv)
    result = read_result(run)
    assert (result["command"], result["threads"]) == (first_command, 2)
    assert [(entry["step"], shlex.split(entry["command"])[2:], entry["threads"]) for entry in result["resumes"]] == [
        (1, commands[0], 1),
        (2, commands[1], 1),
    ]


def test_a_checkpoint_cannot_turn_on_tracking_or_redirect_the_output():
    run = train_run("--total-timesteps", "1")
    state = torch.load(run / "checkpoint.pt")
    state["args"] |= dict(track=True, output_dir="elsewhere")
    torch.save(state, run / "checkpoint.pt")
    args, _ = stica.parse_args(["--init-from", str(run)])
    assert (args.track, args.output_dir) == (False, None)


def rewrite_code_entry(run, script, **changes):
    state = torch.load(run / "checkpoint.pt")
    state["progress"]["origin"]["code"][-1] |= dict(script=script, files={script: "0" * 64}, **changes)
    torch.save(state, run / "checkpoint.pt")


def test_an_edited_script_differs_from_a_later_release_and_from_a_renamed_copy():
    run = train_run("--total-timesteps", "1")
    rewrite_code_entry(run, "stica_ocvrl.py")
    with pytest.warns(UserWarning, match="other code"):
        stica.load_agent(run)
    rewrite_code_entry(run, "stica_ocvrl.py", version="0.0.1")
    stica.main(["--resume", str(run)])
    rewrite_code_entry(run, "my_copy.py")
    with pytest.raises(stica.UserError, match="other code, in my_copy.py"):
        stica.main(["--evaluate", str(run)])


@pytest.mark.parametrize("mode", ["--evaluate", "--resume", "--init-from"])
@pytest.mark.parametrize("module", ["payload", "./payload.py"])
def test_a_checkpoints_module_is_imported_only_when_it_is_typed(mode, module, monkeypatch):
    run = train_run("--env-id", "own_tasks:Buttons", "--total-timesteps", "1")
    state = torch.load(run / "checkpoint.pt")
    state["args"]["env_id"] = f"{module}:Buttons-v0"
    torch.save(state, run / "checkpoint.pt")
    Path("payload.py").write_text("open('imported', 'w').close()")
    monkeypatch.delitem(sys.modules, "payload", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(stica.UserError, match="If you trust it") as error:
        stica.main([mode, str(run)])
    stica.load_agent(run)
    assert not Path("imported").exists()
    stica.parse_args(shlex.split(str(error.value).split("run: ")[1])[2:])
    assert Path("imported").exists()

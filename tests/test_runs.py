"""Whole runs: the run directory, resuming, evaluating, and what is refused. Most use Object Goal, the fastest task."""

import itertools
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
import torch
from conftest import TINY, make_agent, make_learner_with_replay, read_result, train_run
from PIL import Image
from pytorch_optimizer import SOAP
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stica_ocvrl as stica
import stica_safety_gym

SCRIPT_IDS = ["safety gym", "ocvrl"]
BOTH_SCRIPTS = pytest.mark.parametrize("script", [stica_safety_gym, stica], ids=SCRIPT_IDS)
SALIENT_COMMAND = [sys.executable, str(Path(stica.__file__).parent / "ablations/salient.py")]
pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("finished"))
        return train_run()


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished, "a run"))


def start_process(*flags):
    command = [sys.executable, stica.__file__, *TINY.split(), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_same_outcome(run, other):
    a, b = (torch.load(r / "checkpoint.pt", weights_only=True) for r in (run, other))
    for part in ("agent", "replay", "rng", "workers", "noise"):
        torch.testing.assert_close(a[part], b[part], rtol=0, atol=0)


def test_a_run_writes_its_result_logs_and_pictures(finished):
    saved = read_result(finished)
    assert set(saved) == {
        "args",
        "variant",
        "command",
        "commit",
        "code",
        "hardware",
        "threads",
        "versions",
        "evaluations",
        "training",
    }
    assert set(saved["versions"]) == {"stica", "torch", "mujoco"}
    assert [entry["step"] for entry in saved["evaluations"]] == [40, 80]
    assert set(saved["evaluations"][0]) == {
        "step",
        "seconds",
        "episodes",
        "failed_episodes",
        "return",
        "returns",
        *stica.SCORE_NAMES,
    }
    tags = EventAccumulator(str(finished)).Reload().Tags()
    losses = "reconstruction latent_entropy latent_cross transition reward discount policy value"
    assert {f"losses/{name}_loss" for name in losses.split()} <= set(tags["scalars"])
    charts = "episodic_return episodic_length SPS memory_gb"
    assert {"eval/episodic_return", *(f"charts/{name}" for name in charts.split())} <= set(tags["scalars"])
    for name in ("slots.png", "attention.png", "imagination.png", "episode.gif"):
        assert Image.open(finished / "pictures/000080" / name).width >= 384
        assert f"pictures/{Path(name).stem}" in tags["images"]


def test_a_finished_run_can_be_extended(finished):
    run = train_run("--total-timesteps", "50")
    stica.main(["--resume", str(run), "--total-timesteps", "80"])
    assert_same_outcome(finished, run)


def test_soap_state_survives_a_weights_only_checkpoint(tmp_path):
    saved, loaded = (make_learner_with_replay(make_agent(soap=True)) for _ in range(2))
    for _ in range(3):
        saved.update_world_model(with_autoencoder=False)
    stica_safety_gym.save_checkpoint(saved, "stica", tmp_path)
    state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    loaded.agent.load_state_dict(state["agent"])
    loaded.load_state_dict(state)
    assert isinstance(loaded.optimizers["dynamics"], SOAP)
    for learner in (saved, loaded):
        torch.manual_seed(0)
        for _ in range(learner.optimizers["dynamics"].param_groups[0]["precondition_frequency"]):  # one refresh
            learner.update_world_model(with_autoencoder=False)
    torch.testing.assert_close(loaded.agent.state_dict(), saved.agent.state_dict(), rtol=0, atol=0)


def test_the_paper_presets_code_path_trains():
    sizes = "--dynamics-layers 2 --policy-layers 2 --autoencoder-units 32 --history-length 3"
    run = train_run("--preset", "paper", "--total-timesteps", "50", "--autoencoder-windows", "0", *sizes.split())
    assert torch.load(run / "checkpoint.pt")["progress"]["updates"] == 2


def test_the_seed_decides_the_run_and_evaluation_does_not(finished):
    assert_same_outcome(finished, train_run("--eval-every", "25", "--eval-episodes", "2", "--checkpoint-every", "1000"))
    with pytest.raises(AssertionError):
        assert_same_outcome(finished, train_run("--seed", "2"))


def test_a_run_killed_at_its_start_resumes_to_the_same_result(finished):
    with start_process() as process:
        while not list(Path().glob("runs/*__*")) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    (run,) = Path().glob("runs/*__*")
    assert process.returncode == -signal.SIGKILL
    stica.main(["--resume", str(run)])
    assert_same_outcome(finished, run)


def install_test_hooks(script, monkeypatch, signal_number=None):
    """Shorten Safety Gym's episodes to 12 steps, and raise `signal_number` when step 64 has been stored."""
    add, reset = script.ReplayBuffer.add, stica_safety_gym.SafetyGym.reset

    def add_and_signal(replay, *row):
        add(replay, *row)
        if replay.count == 64 and signal_number:
            signal.raise_signal(signal_number)

    def reset_with_time_limit(env, **kwargs):
        env.sim.task.num_steps = 24
        return reset(env, **kwargs)

    monkeypatch.setattr(script.ReplayBuffer, "add", add_and_signal)
    monkeypatch.setattr(stica_safety_gym.SafetyGym, "reset", reset_with_time_limit)


def train_until_killed(script_name, flags):
    script = sys.modules[script_name]
    install_test_hooks(script, pytest.MonkeyPatch(), signal.SIGKILL)
    train_run(*flags, script=script)


@pytest.mark.parametrize(
    "script, env_id", [(stica_safety_gym, "safetycarbutton1-v0"), (stica, "ObjectGoal")], ids=SCRIPT_IDS
)
def test_a_run_stopped_in_mid_episode_resumes_to_the_same_bits(script, env_id, monkeypatch):
    flags = f"--env-id {env_id} --num-envs 3 --learning-starts 31 --buffer-size 50 --updates-per-step 0.2".split()
    with monkeypatch.context() as patch:
        install_test_hooks(script, patch, signal.SIGTERM)
        terminated = train_run(*flags, script=script)
    process = multiprocessing.get_context("spawn").Process(target=train_until_killed, args=(script.__name__, flags))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (killed,) = {path.resolve() for path in Path().glob("runs/*__*")} - {terminated}

    install_test_hooks(script, monkeypatch)
    uninterrupted = train_run(*flags, script=script)
    tags = EventAccumulator(str(uninterrupted)).Reload().Tags()["scalars"]
    assert ("charts/episodic_cost" in tags) == (script is stica_safety_gym)
    for run, expected_step in [(terminated, 66), (killed, 60)]:
        state = torch.load(run / "checkpoint.pt", weights_only=True)
        assert state["replay"]["count"] == expected_step and state["progress"]["updates"] > 2
        assert sum(bool(worker["actions"]) for worker in state["workers"]) >= 2
        script.main(["--resume", str(run)])
        assert_same_outcome(uninterrupted, run)
        for key in ("evaluations", "training"):
            actual, expected = ([entry | {"seconds": 0} for entry in read_result(r)[key]] for r in (run, uninterrupted))
            assert actual == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_prints_the_command_that_resumes(finished, number, request):
    previous_handler = signal.signal(number, signal.SIG_DFL)  # under nohup, the child would inherit an ignored SIGHUP
    request.addfinalizer(lambda: signal.signal(number, previous_handler))
    with start_process("--exp-name", "it's mine") as process:
        next(line for line in process.stdout if line.startswith("run directory"))
        process.send_signal(number)
        command = shlex.split(process.stdout.readlines()[-1])
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0 and command[:3] == [sys.executable, stica.__file__, "--resume"]
    stica.main(command[2:])
    assert_same_outcome(finished, Path(command[-1]))


def test_a_signal_during_the_warm_up_loses_nothing(finished, monkeypatch):
    warm_up = stica.Learner.warm_up
    with monkeypatch.context() as patch:
        patch.setattr(stica.Learner, "warm_up", lambda self: (warm_up(self), signal.raise_signal(signal.SIGTERM)))
        run = train_run()
    assert torch.load(run / "checkpoint.pt")["progress"]["warmup_updates"] == 1
    stica.main(["--resume", str(run)])
    assert_same_outcome(finished, run)


def test_a_save_that_fails_leaves_the_last_checkpoint(finished, run, monkeypatch):
    def raise_disk_full(state, file):
        file.write(b"half")
        raise OSError("no space")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(OSError, match="cannot write .*checkpoint.pt"):
        stica.main(["--resume", str(run), "--total-timesteps", "81"])
    assert_same_outcome(finished, run)
    assert not list(run.glob("*.partial")) and read_result(run) == read_result(finished)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_checkpoint(finished, run, monkeypatch):
    monkeypatch.setattr(stica, "compute_gae", lambda reward, *_: reward * torch.nan)
    with pytest.raises(stica.UserError, match="policy_loss is nan"):
        stica.main(["--resume", str(run), "--total-timesteps", "200", "--checkpoint-every", "1000"])
    assert_same_outcome(finished, run)
    assert stica.parse_args(["--resume", str(run)])[0].total_timesteps == 200


def test_runs_of_the_same_second_get_their_own_directories(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    assert [train_run("--total-timesteps", "1").name[-4:] for _ in range(2)] == ["1000", "1001"]


def test_evaluate_repeats_the_last_evaluation_and_changes_no_checkpoint(finished, run, capsys):
    stica.main(["--evaluate", f"{run}/checkpoint.pt"])
    scores, last = json.loads(capsys.readouterr().out.splitlines()[-1]), read_result(run)["evaluations"][-1]
    assert scores | {"seconds": 0} == last | {"seconds": 0}
    pictures = [(run / "pictures" / name / "episode.gif").read_bytes() for name in ("evaluate-seed-1", "000080")]
    assert pictures[0] == pictures[1]
    stica.main(["--evaluate", str(run), "--seed", "7", "--eval-episodes", "3"])
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])["returns"]) == 3
    assert_same_outcome(finished, run)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--env-id SafetyPointButon2", "nearest is SafetyPointButton2"),
        ("--preset huge", "small or paper"),
        ("--batch-size 0", "--batch-size"),
        ("--dynamics-dim 1000000", "--dynamics-dim"),
        ("--num-heads 4 --policy-dim 50", "multiple of 8"),
        ("--num-slots 65", "from 1 to 64"),
        ("--env-id ObjectGoal", "stica_ocvrl.py"),
        ("--cuda False", "--no-cuda"),
        ("--track=1", "--no-track"),
        ("--updates-per-step 1e9", "to 100,"),
        ("--policy-lr inf", "from 0 to"),
        (f"--seed {2**63}", "from 0 to"),
        ("--imagination-batch 8192 --imagination-horizon 8192", "from 1 to 1024"),
        ("--num-slots 64 --autoencoder-windows 8192 --autoencoder-frames 0", "GB for an update"),
        ("--imagination-batch 8192 --imagination-horizon 1024", "GB for an update .*--imagination-batch"),
        ("--dynamics-dim 8192 --dynamics-layers 8192", "from 1 to 128"),
        ("--dynamics-dim 8192 --dynamics-layers 128", "GB for the networks"),
        ("--batch-size 8192 --history-length 64 --autoencoder-windows 0 --autoencoder-frames 0", "--batch-size"),
        ("--gamma 1.5", "from 0 to 1"),
        ("--policy-lr nan", "--policy-lr"),
        ("--seed -1", "--seed"),
        ("--buffer-size 2", "--buffer-size"),
        ("--num-envs 0", "--num-envs"),
        ("--num-envs 8 --history-length 4 --learning-starts 32", "--learning-starts"),
        ("--encoder-layers 1", "--encoder-layers"),
        ("--ending-share 1.1", "from 0 to 1"),
        ("--advantage-floor 0", "--advantage-floor"),
        ("--total-timesteps 1000000000 --buffer-size 1000000000", "GB of memory"),
        ("--exp-name ../up", "--exp-name"),
        ("--resume nowhere", "no checkpoint at nowhere"),
        ("--evaluate nowhere", "no checkpoint at nowhere"),
        ("--resume a --evaluate a", "not both"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, message):
    with pytest.raises(stica_safety_gym.UserError, match=message):
        stica_safety_gym.main(flags.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize("mode", ["--resume", "--evaluate"])
def test_bad_checkpoints_are_refused(run, mode):
    def assert_refused(message, *flags, script=stica):
        with pytest.raises(script.UserError, match=message):
            script.main([mode, str(run), *flags])

    assert_refused("--num-slots 1 does not match", "--num-slots", "1")
    if mode == "--resume":
        assert_refused("--env-id ObjectInteraction does not match", "--env-id", "objectinteraction")
    assert_refused("--total-timesteps 10", "--total-timesteps", "10")
    assert_refused("another script", script=stica_safety_gym)
    path = run / "checkpoint.pt"
    saved_bytes, state = path.read_bytes(), torch.load(path)
    for content, message in [
        (state | {"format": 99}, "format 99"),
        (state | {"agent": {}}, "do not match"),
        ({"weights": 1}, "not a STICA checkpoint"),
        ({"format": 1, "args": {}}, "not a STICA checkpoint"),
        (state | {"args": state["args"] | {"extra": 1}}, "lacks: extra"),
    ]:
        torch.save(content, path)
        assert_refused(message)
    path.write_bytes(saved_bytes[: len(saved_bytes) // 2])
    assert_refused("cut off")


@pytest.mark.parametrize("mode", ["--resume", "--evaluate", "--init-from"])
def test_one_flipped_bit_in_a_tensor_is_detected(run, mode):
    path = run / "checkpoint.pt"
    with zipfile.ZipFile(path) as archive:
        entry = next(entry for entry in archive.infolist() if "/data/" in entry.filename and entry.file_size > 4000)
    content = bytearray(path.read_bytes())
    content[entry.header_offset + 2000] ^= 1
    path.write_bytes(content)
    torch.load(path)  # torch does not notice
    with pytest.raises(stica.UserError, match="damaged"):
        stica.main([mode, str(run)])


def test_an_unreadable_checkpoint_is_not_called_damaged(run, monkeypatch):
    monkeypatch.setattr(zipfile, "ZipFile", Mock(side_effect=PermissionError("Permission denied")))
    with pytest.raises(stica.UserError, match="cannot read .*Permission denied"):
        stica.main(["--evaluate", str(run)])


def test_a_run_cannot_be_resumed_twice_at_once(run, monkeypatch):
    monkeypatch.setattr(stica.lock_run_directory, "__defaults__", (0,))
    with filelock.FileLock(run / ".lock"), pytest.raises(stica.UserError, match="another process"):
        stica.main(["--resume", str(run)])


def test_a_resume_continues_from_the_checkpoint_that_the_locks_holder_saves(finished, monkeypatch):
    run, lock_run_directory = train_run("--total-timesteps", "1"), stica.lock_run_directory

    def lock_after_a_save(directory):
        shutil.copy(finished / "checkpoint.pt", run)
        return lock_run_directory(directory)

    monkeypatch.setattr(stica, "lock_run_directory", lock_after_a_save)
    stica.main(["--resume", str(run)])
    assert_same_outcome(finished, run)


@pytest.mark.parametrize("interrupted", ["run_eval_episode", "ReplayBuffer.reencode"])
def test_a_signal_interrupts_a_long_call_and_the_resume_repeats_it(finished, interrupted, monkeypatch):
    def signal_and_block(*_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal did not interrupt")

    with monkeypatch.context() as patch:
        patch.setattr(f"stica_ocvrl.{interrupted}", signal_and_block)
        run = train_run()
    assert stica.read_checkpoint(run)["replay"]["count"] == (40 if interrupted == "run_eval_episode" else 30)
    stica.main(["--resume", str(run)])
    assert_same_outcome(finished, run)
    assert [entry["step"] for entry in read_result(run)["evaluations"]] == [40, 80]


def test_a_resume_with_no_steps_left_evaluates(monkeypatch):
    with monkeypatch.context() as patch:
        install_test_hooks(stica, patch, signal.SIGTERM)
        run = train_run()
    stica.main(["--resume", str(run), "--total-timesteps", "64"])
    assert [entry["step"] for entry in read_result(run)["evaluations"]] == [40, 64]


def test_a_closed_pipe_loses_no_step():
    with start_process(
        "--learning-starts", "1e5", "--total-timesteps", "1e5", "--checkpoint-every", "1e5", "--eval-every", "1e5"
    ) as process:
        run = Path(next(line for line in process.stdout if line.startswith("run directory")).split()[-1])
        while not re.search(r"\| [1-9]\d*/100000", process.stderr.read(200)):
            pass
        process.stdout.close()
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert stica.read_checkpoint(run)["replay"]["count"] > 0


def test_nohup_keeps_a_run_going():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stica.stop_on_signals() as stop:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)
    assert not stop.is_set()


def test_evaluation_prints_its_score_if_the_figures_cannot_be_written(run, capsys):
    shutil.rmtree(run / "pictures")
    (run / "pictures").touch()
    stica.main(["--evaluate", str(run)])
    output = capsys.readouterr()
    assert json.loads(output.out.splitlines()[-1])["episodes"] == 1 and "figures are not written" in output.err


def test_a_run_too_short_to_train_says_so(capsys):
    stica.main(["--total-timesteps", "1e1", "--eval-episodes", "1", "--output-dir", "elsewhere/runs"])
    assert "nothing will be trained" in capsys.readouterr().err
    assert [path.parts[0] for path in Path().rglob("result.json")] == ["elsewhere"]


@pytest.mark.parametrize("typed", ["1e5", "100_000", "100,000", "100000.0"])
def test_an_integer_takes_the_usual_forms(typed):
    assert repr(stica.parse_args(["--anneal-steps", typed, "--seed", str(2**62 + 1)])[0].anneal_steps) == "100000"


def test_version_writes_nothing(capsys):
    with pytest.raises(SystemExit):
        stica.main(["--version"])
    assert capsys.readouterr().out == f"stica {stica.VERSION}\n" and not list(Path().iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_replay_past_the_address_space_limit_is_refused_and_a_resume_may_lower_it(run):
    code = f"""import psutil, resource, stica_ocvrl, os
resource.setrlimit(resource.RLIMIT_AS, 2 * [psutil.Process().memory_info().vms + 1_200_000_000])
os.chdir({os.getcwd()!r})
stica_ocvrl.cli()"""
    command = [sys.executable, "-c", code, "--resume", str(run), "--total-timesteps", "1e5"]
    process = subprocess.run(command, cwd=Path(stica.__file__).parent, capture_output=True, text=True)
    assert "1.5 GB for the replay (lower --buffer-size)" in process.stderr and "Traceback" not in process.stderr
    latest = stica.read_checkpoint(run)["replay"]["columns"][0][-50:].clone()
    stica.main(["--resume", str(run), "--buffer-size", "50"])
    assert torch.equal(stica.read_checkpoint(run)["replay"]["columns"][0], latest.roll(30, 0))


def test_more_slots_than_can_be_enumerated_train():
    assert read_result(train_run("--num-slots", "12", "--total-timesteps", "50"))["evaluations"][-1]["step"] == 50


def test_tracking_mirrors_the_scalars_to_an_offline_wandb_run(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with start_process("--track", "--wandb-project-name", "my-project") as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    (log,) = Path("runs").glob("*__*/wandb/offline-run-*/*.wandb")
    assert all(text in log.read_bytes() for text in (b"my-project", b"eval/episodic_return", b"learning_starts"))


@pytest.mark.parametrize(
    "version, name",
    [(5, "benchmark"), (5, "own_task"), *itertools.product((6, 7), ("benchmark", "own_task", "safety_gym"))],
)
def test_a_run_of_an_earlier_format_opens_whole_and_resumes(version, name):
    with tarfile.open(Path(__file__).parent / f"checkpoint_formats/{version}.tar.xz") as tar:
        tar.extractall()
    saved, script = torch.load(f"{name}/checkpoint.pt"), stica_safety_gym if name == "safety_gym" else stica
    for step_count in (44, 60):  # first without a new step
        script.main(["--resume", name, "--env-id", saved["args"]["env_id"], "--total-timesteps", str(step_count)])
        state = torch.load(f"{name}/checkpoint.pt")
        if step_count == 44:
            torch.testing.assert_close({key: state["agent"][key] for key in saved["agent"]}, saved["agent"])
            torch.testing.assert_close(state["replay"], saved["replay"], rtol=0, atol=0)
            for network, optimizer in saved["optimizers"].items():
                if optimizer["param_groups"][0].get("fused"):  # AdamW; SOAP's state is not all tensors
                    torch.testing.assert_close(state["optimizers"][network]["state"], optimizer["state"])
    assert state["format"] == stica.CHECKPOINT_FORMAT and state["progress"]["updates"] == (60 - 30) // 4
    changed = saved["args"].items() - state["args"].items() - {("reencode_every", 10_000)}
    assert changed == {("total_timesteps", 44)} and not state["args"]["merge_threshold"]
    assert (
        state["args"]["reencode_frames"] and state["progress"]["evaluations"][:-1] == saved["progress"]["evaluations"]
    )
    if name == "safety_gym":  # it keeps the scene that it trained on
        first_frame = saved["replay"]["columns"][0][0].int().numpy()
        with script.make_env(saved["args"]["env_id"], script.load_agent(name).args) as env:
            assert env.floor_reflection == (version < 7)
            assert abs(env.reset(seed=script.get_episode_seed(1, 0, evaluation=False))[0] - first_frame).mean() < 0.1


@pytest.mark.parametrize(
    "setup, advice",
    [
        ("sys.modules['safety_gymnasium'] = None", "pip install --no-deps safety-gymnasium==1.0.0"),
        pytest.param(
            "os.environ.update(MUJOCO_GL='egl', __EGL_VENDOR_LIBRARY_FILENAMES='none.json')",
            "apt-get install libegl1",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux renders through EGL"),
        ),
    ],
)
def test_a_missing_simulator_gets_the_command_that_installs_it(setup, advice):
    script = shutil.copy(stica_safety_gym.__file__, os.pardir)  # it runs when copied out alone
    code = f"import os, runpy, sys; {setup}; runpy.run_path({script!r}, run_name='__main__')"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 1 and advice in process.stderr and "Traceback" not in process.stderr
    assert not list(Path().iterdir())


def get_suggested_command(script, argv):
    with pytest.raises(script.UserError, match="salient") as error:
        script.main(argv)
    return shlex.split(str(error.value).split("Run: ")[1])


@BOTH_SCRIPTS
@pytest.mark.parametrize("flags", ["--salient-slots", "--seed 3 --no-ordinal-code", "--saliency_threshold=0.5"])
def test_a_salient_flag_is_refused_with_the_command_that_accepts_it(script, flags):
    default_task, other_task = ["--env-id", script.Args.env_id], ["--env-id", script.ENV_IDS[-1]]
    assert get_suggested_command(script, flags.split()) == [*SALIENT_COMMAND, *default_task, *flags.split()]
    argv = [*flags.split(), *other_task]
    assert get_suggested_command(script, argv) == [*SALIENT_COMMAND, *argv]
    assert not list(Path().iterdir())


@BOTH_SCRIPTS
@pytest.mark.parametrize("mode", ["--resume", "--evaluate"])
def test_a_format_4_run_is_refused_with_the_command_that_opens_it(script, mode):
    Path("old run").mkdir()
    shutil.copy(Path(__file__).parent / "checkpoint_format_4/checkpoint.pt", "old run")
    argv = [mode, "old run", "--threads", "1"]
    assert get_suggested_command(script, argv) == [*SALIENT_COMMAND, *argv]
    assert os.listdir("old run") == ["checkpoint.pt"]

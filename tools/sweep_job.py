"""One run of a sweep: which results are valid for it, and the submitit job that trains it and files its result."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import submitit

type Result = dict[str, Any]  # a run's result.json
POLL_SECONDS = 0.1


def hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def list_changed_files(hashes: dict[str, str | None]) -> list[str]:
    return [path for path, digest in hashes.items() if hash_file(Path(path)) != digest]


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, truncated or not a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(value, indent=1) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_finished(result: Result) -> bool:
    return any(entry["step"] == result["args"]["total_timesteps"] for entry in result.get("evaluations", []))


@contextlib.contextmanager
def catch_signals(*numbers: int) -> Iterator[set[int]]:
    """Collect the signals that arrive, in place of their handlers."""
    received: set[int] = set()
    handlers = {number: signal.signal(number, lambda number, _: received.add(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def block_signals(*numbers: int) -> Iterator[None]:
    """A process started in this context inherits the signal mask, and so never receives these signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass
class Job(submitit.helpers.Checkpointable):
    title: str
    argv: tuple[str, ...]  # the script and its flags
    settings: dict[str, Any]  # the `args` that argv gives
    files: dict[str, str | None]  # the SHA-256 of each file that the run depends on, by path
    output_directory: Path  # the parent of all jobs' directories
    result_path: Path  # where the finished result is filed

    @property
    def directory(self) -> Path:
        """The script's --output-dir. Other settings or other code give another directory."""
        return self.output_directory / f"{self.title}__{hash_json([self.settings, self.file_versions])}"

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    @property
    def file_versions(self) -> list[tuple[str, str | None]]:
        return sorted({(Path(path).name, digest) for path, digest in self.files.items()}, key=str)

    def list_changed_settings(self, result: Result) -> list[str]:
        """Among those that both have: a later release may add or remove settings."""
        changed = {name for name, value in result["args"].items() if self.settings.get(name, value) != value}
        if any(entry["episodes"] != self.settings["eval_episodes"] for entry in result["evaluations"]):
            changed.add("eval_episodes")  # a resume may have changed it, and a later one restored it
        return sorted(changed)

    def list_changed_code(self, result: Result) -> list[str]:
        """The files that differ from the job's, in any version of the code that trained `result`."""
        recorded = {item for entry in result["code"] for item in entry["files"].items()}
        changed = (recorded | set(map(tuple, result.get("dependencies", [])))) - set(self.file_versions)
        script_directory = Path(self.argv[0]).resolve().parent  # has the modules that are imported after parse_args
        return sorted({name for name, digest in changed if hash_file(script_directory / name) != digest})

    def is_valid(self, result: Result) -> bool:
        """Whether this job's settings and code alone have trained `result`."""
        if not result.get("code") or result["args"] != self.settings:
            return False
        return not self.list_changed_settings(result) and not self.list_changed_code(result)

    def find_run(self) -> tuple[Path | None, Result]:
        """The newest valid run directory of this job, and its result."""
        paths = sorted(self.directory.glob("*/result.json"), reverse=True)
        return next(((path.parent, result) for path in paths if self.is_valid(result := read_json(path))), (None, {}))

    def file_result(self) -> bool:
        """File the job's finished run, if it has one. `dependencies` has each name and hash that `code` lacks."""
        if not is_finished(result := self.find_run()[1]):
            return False
        dependencies = [list(item) for item in self.file_versions if item not in result["code"][-1]["files"].items()]
        result |= dict(dependencies=dependencies) if dependencies else {}
        if read_json(self.result_path) != result:
            write_json(self.result_path, result)
        return True

    def run_script(self) -> set[int]:
        """Start or resume the run, and wait for it. On a signal, wait until it has saved. Returns those signals."""
        resume = ["--resume", str(run_directory)] if (run_directory := self.find_run()[0]) else []
        command = [sys.executable, *self.argv, "--output-dir", str(self.directory), *resume]
        with catch_signals(signal.SIGTERM, signal.SIGUSR2) as received, self.log_path.open("a") as log:
            with block_signals(signal.SIGUSR2):  # Slurm sends it to every process of the job, before the time limit
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            while process.poll() is None and not received:
                time.sleep(POLL_SECONDS)
            process.terminate()
            process.wait()
        return received

    def __call__(self) -> str:
        """Train the run to its end, and file its result. Returns an error message, which is empty on success."""
        self.directory.mkdir(parents=True, exist_ok=True)
        received: set[int] = set()
        try:
            with filelock.FileLock(self.directory / "job.lock", blocking=False):
                if not list_changed_files(self.files) and not is_finished(self.find_run()[1]):
                    received = self.run_script()
                if changed := list_changed_files(self.files):
                    return f"{', '.join(changed)} changed after the sweep started"
                if self.file_result():
                    return ""
        except filelock.Timeout:
            return "another sweep is training it"
        if signal.SIGTERM in received:
            sys.exit(128 + signal.SIGTERM)  # submitit records no outcome, since Slurm may run the job again
        if signal.SIGUSR2 in received:
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues the job
        last_line = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"it did not finish with the command's settings. {self.log_path} ends with: {last_line}"

"""Run a variant with the main script of the benchmark that the command line names."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import stica_ocvrl
import stica_safety_gym as stica  # the variants subclass its agent, which both scripts define identically

USER_ERRORS = (stica.UserError, stica_ocvrl.UserError, OSError)


def select_benchmark_module(argv: Sequence[str] | None = None) -> Any:
    """The main script for --env-id, or for a saved run's environment. That script validates the flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env-id", "--env_id", default="Safety")
    parser.add_argument("--resume", "--evaluate", "--init-from", "--init_from", dest="run", type=Path)
    typed = parser.parse_known_args(argv)[0]
    if typed.run:  # only the Safety Gym script has this setting
        is_safety_gym = "green_target" in stica.read_checkpoint(typed.run, verify=False)["args"]
    else:
        env_id = typed.env_id.strip().lower().removeprefix("stica_safety_gym:")
        is_safety_gym = env_id.startswith("safe") and ":" not in env_id
    return stica if is_safety_gym else stica_ocvrl


def launch(make_variant: Callable[[Any], Any]) -> None:
    """`make_variant(script)` returns a `script.Variant`."""
    try:
        script = select_benchmark_module()
        script.main(variant=make_variant(script))
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

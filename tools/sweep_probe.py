"""Print the settings and source files of a script's command lines, without training. tools.sweep calls this.

Standard input is a JSON list of argument lists, which all start with the same script. Each gives one line of JSON.
The script runs as __main__ until its parse_args returns, so it may define and launch its variant in any way.
"""

import contextlib
import json
import os
import runpy
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class ArgumentsParsed(BaseException):
    """Stops the script. Its argument is the serialised settings."""


def get_agent_args(frame: FrameType, args: Any) -> Any:
    """A run records its agent's `args`, in which make_agent may override a setting, as ablations/no_br.py does.

    `frame` is that of parse_args. No task is opened, since a cluster's login node may be unable to render. A variant
    that needs its task's own action space is therefore taken to override nothing.
    """
    with contextlib.suppress(Exception), frame.f_globals["torch"].device("meta"):
        return frame.f_locals["variant"].make_agent(args, frame.f_globals["gym"].spaces.Box(-1, 1, (2,))).args
    return args


def stop_after_parse_args(code: CodeType, offset: int, returned: Any) -> object:
    frame = sys._getframe(1)
    if code.co_name == "parse_args" and "serialize_args" in frame.f_globals:
        raise ArgumentsParsed(frame.f_globals["serialize_args"](get_agent_args(frame, returned[0])))
    return sys.monitoring.DISABLE


def parse_settings(argv: list[str]) -> dict[str, Any]:
    sys.argv, sys.path[0] = argv, str(Path(argv[0]).resolve().parent)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(argv[0], run_name="__main__")
    except ArgumentsParsed as parsed:
        return parsed.args[0]
    sys.exit(f"error: {argv[0]} exited without calling a main script's parse_args")


def list_source_files() -> list[str]:
    """The files of the imported modules, without those of libraries other than an installed STICA."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return [
        os.path.abspath(file)
        for name, file in files.items()
        if name != "__main__" and file and os.path.isfile(file)
        if name.startswith("stica_") or not file.startswith(LIBRARY_DIRECTORIES)
    ]


if __name__ == "__main__":
    sys.monitoring.use_tool_id(tool_id := 3, "sweep_probe")
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.PY_RETURN, stop_after_parse_args)
    sys.monitoring.set_events(tool_id, sys.monitoring.events.PY_RETURN)
    for argv in json.load(sys.stdin):
        settings = parse_settings(argv)
        print(json.dumps([settings, [os.path.abspath(argv[0]), *list_source_files()]]), flush=True)

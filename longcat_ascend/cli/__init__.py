"""The `longcat-ascend` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import importlib.metadata
import sys
import traceback

from longcat_ascend.errors import UserError

COULD_NOT_RUN = 2
COMMANDS = {
    "plan": "say whether the model fits, and how to start it",
    "doctor": "check this machine before serving",
    "check": "compare the NPU's results with the CPU reference",
    "report": "check and time this machine, and write one archive for a bug report",
    "quantize": "write a W8A8 checkpoint",
    "bench": "count and model a step's cost, or time the reference",
    "emulate": "run a command on emulated NPUs",
    "demo": "serve a toy checkpoint and talk to it",
}
_SERVING_STACK = ("vllm", "vllm_ascend", "torch_npu", "triton")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="longcat-ascend", description="LongCat-Flash-Lite-Sparse on Ascend NPUs")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("longcat-ascend"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> int:
    """Exit status: 0 for yes, 1 for no, 2 for could not run."""
    try:
        arguments = _parse(sys.argv[1:] if words is None else words)
        return arguments.run(arguments)
    except (UserError, OSError) as error:
        print(f"longcat-ascend: {error}", file=sys.stderr)
    except Exception as error:  # a crash must not exit with 1, which means "no"
        if isinstance(error, ModuleNotFoundError) and error.name in _SERVING_STACK:
            print(
                f"longcat-ascend: this command needs {error.name}. Run it in the official vllm-ascend image, or, "
                "with no NPU, run `make venv` in a clone and put `longcat-ascend emulate --` before it.",
                file=sys.stderr,
            )
        else:
            traceback.print_exc()
    return COULD_NOT_RUN

"""`longcat-ascend emulate`: become COMMAND, with emulated NPUs in its environment."""

import argparse
import os
import shutil

from longcat_ascend.emulator.launcher import environment
from longcat_ascend.emulator.settings import CHIPS, Settings
from longcat_ascend.errors import UserError

GIB = 1 << 30
MAX_DEVICES, MAX_GIB = 64, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--chip A2|A3] [--devices N] [--memory GIB] -- COMMAND..."
    parser.add_argument("--chip", choices=CHIPS, default=Settings.chip, help="default: %(default)s")
    parser.add_argument("--devices", type=int, default=Settings.devices, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--memory", type=float, default=Settings.memory_bytes / GIB, metavar="GIB", help="each; default: %(default)g"
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="a program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.devices <= MAX_DEVICES:
        raise UserError(f"--devices is {arguments.devices}: give a number from 1 to {MAX_DEVICES}")
    if not 0 < arguments.memory <= MAX_GIB:
        raise UserError(f"--memory is {arguments.memory:g}: give a size above 0 and up to {MAX_GIB} GiB")
    variables = environment(Settings(arguments.chip, arguments.devices, int(arguments.memory * GIB)))
    program = shutil.which(arguments.command[0], path=variables["PATH"])
    if program is None:
        raise UserError(f"cannot run {arguments.command[0]!r}: give a program on PATH, or the path of an executable")
    os.execve(program, arguments.command, variables)

"""`longcat-ascend report [CHECKPOINT]`"""

import argparse
import os
import time
from dataclasses import fields, replace
from pathlib import Path

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator import settings as emulator
from longcat_ascend.errors import UserError
from longcat_ascend.report.run import MachineReport, ReportRequest
from longcat_ascend.report.steps import TimedStep
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import add_engine_flags, check_range, given_settings
from longcat_ascend.spec.kernel_options import KernelOptions

_NOT_FOR_A_REPORT = ("--quantization", "--data-parallel-size", "--max-model-len", "--max-num-seqs")
_SETTINGS = (*(field.name for field in fields(KernelOptions)), "mapped_gather", "hccl")
_LARGEST = TimedStep(batch=256, context=131_072)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, load = parser.add_argument, TimedStep(2, 160) if emulator.active() else TimedStep(32, 4096)
    add("checkpoint", nargs="?", metavar="CHECKPOINT", help="a folder (default: a small generated checkpoint)")
    add("--output", type=Path, metavar="FILE", help="the archive (default: longcat-report-DATE-TIME.zip)")
    add("--batch", type=int, default=load.batch, metavar="N", help="in the larger decode step; default: %(default)s")
    add("--context", type=int, default=load.context, metavar="TOKENS", help="of each request; default: %(default)s")
    add(
        "--try",
        dest="settings",
        action="append",
        choices=(*_SETTINGS, "none"),
        metavar="NAME",
        help="time only this setting, each of which costs an engine start; may be repeated: %(choices)s",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser, without=_NOT_FOR_A_REPORT)


def run(arguments: argparse.Namespace) -> int:
    if arguments.checkpoint == "":
        raise UserError("The CHECKPOINT is empty. Give a folder, or leave it out.")
    engine = replace(EngineSpec(draft_tokens=LongcatConfig.mtp_steps), **given_settings(arguments))
    most_requests = engine.chunk // 2 // (1 + engine.draft_tokens)  # prompts need room in a step too
    check_range("--batch", arguments.batch, min(_LARGEST.batch, most_requests))
    check_range("--context", arguments.context, _LARGEST.context)
    archive = arguments.output or Path(time.strftime("longcat-report-%Y%m%d-%H%M%S.zip"))
    if archive.exists() or not os.access(archive.parent, os.W_OK):
        raise UserError(f"Cannot write {archive}. Give --output a new file in a folder that exists and is writable.")
    load = TimedStep(arguments.batch, arguments.context)
    report = MachineReport(ReportRequest(arguments.checkpoint, engine, arguments, load, arguments.settings, archive))
    report.make()
    print(report.as_json() if arguments.json else f"{report.as_text()}\nWrote {archive}. Attach it to a bug report.")
    return 0 if report.passed else 1

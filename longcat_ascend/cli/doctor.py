"""longcat-ascend doctor"""

import argparse
import dataclasses
import json

from longcat_ascend.doctor import examine
from longcat_ascend.errors import UserError
from longcat_ascend.spec.flags import add_engine_flags, check_range


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a checkpoint's folder, to check that it is complete and fits")
    parser.add_argument("--devices", type=int, metavar="N", help="how many you will use on this host (default: all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.checkpoint == "":
        raise UserError("The CHECKPOINT is empty. Give a folder, or leave it out.")
    check_range("--devices", arguments.devices)
    diagnoses = examine(arguments.checkpoint, arguments.devices, arguments)
    failures = sum(diagnosis.status == "failed" for diagnosis in diagnoses)
    if arguments.json:
        findings = [dataclasses.asdict(found) | {"cure": found.fix} for found in diagnoses]  # 0.1.0's name for it
        print(json.dumps({"ready": not failures, "findings": findings}))
    else:
        print(*diagnoses, f"Not ready: {failures} failed." if failures else "Nothing failed.", sep="\n")
    return 1 if failures else 0

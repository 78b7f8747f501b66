"""longcat-ascend doctor"""

import argparse
import dataclasses
import json

from longcat_ascend.doctor import examine
from longcat_ascend.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a checkpoint's folder, to check that it is complete")
    parser.add_argument("--devices", type=int, metavar="N", help="how many devices you will use (default: all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if arguments.devices is not None and arguments.devices < 1:
        raise UserError(f"--devices is {arguments.devices}. Give 1 or more.")
    findings = examine(arguments.checkpoint, arguments.devices)
    failures = sum(finding.status == "failed" for finding in findings)
    if arguments.json:
        print(json.dumps({"ready": not failures, "findings": [dataclasses.asdict(finding) for finding in findings]}))
    else:
        for finding in findings:
            print(f"{finding.status:8}{finding.subject:15}{finding.detail}")
            if finding.cure:
                print(f"{'':23}-> {finding.cure}")
        print(f"Not ready: {failures} failed." if failures else "Nothing failed.")
    return 1 if failures else 0

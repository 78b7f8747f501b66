"""`longcat-ascend quantize SOURCE DESTINATION`"""

import argparse
import shlex
import sys

from longcat_ascend.cli import COULD_NOT_RUN
from longcat_ascend.quantize import quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the bfloat16 checkpoint: a folder or a hub name")
    parser.add_argument("destination", metavar="DESTINATION", help="a new or empty folder, or an interrupted run's")
    parser.add_argument("--revision", help="the branch, tag or commit of a hub name")


def run(arguments: argparse.Namespace) -> int:
    try:
        checkpoint = quantize(arguments.source, arguments.destination, arguments.revision)
    except KeyboardInterrupt:
        print("longcat-ascend: interrupted. Run the same command again to resume.", file=sys.stderr)
        return COULD_NOT_RUN
    size = sum(tensor.spec.nbytes for tensor in checkpoint.stored.values())
    print(f"Wrote {size / 2**30:.2f} GiB of W8A8 weights. Next: vllm serve {shlex.quote(str(checkpoint.folder))}")
    return 0

"""`longcat-ascend quantize SOURCE DESTINATION`"""

import argparse
import contextlib
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.files import REPORT_FILE, read_json
from longcat_ascend.checkpoint.reader import BrokenCheckpoint
from longcat_ascend.cli import COULD_NOT_RUN
from longcat_ascend.host.cores import use_all_cores
from longcat_ascend.quantize import quantize
from longcat_ascend.quantize.damage import LEAST_INDEXER_AGREEMENT, MOST_KL, MOST_PERPLEXITY_RATIO
from longcat_ascend.quantize.recipe import ATTENTION_CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, calibration = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("source", metavar="SOURCE", help="the bfloat16 checkpoint: a folder or a hub name")
    add("destination", metavar="DESTINATION", help="a new or empty folder, or an interrupted run's")
    add("--revision", help="the branch, tag or commit of a hub name")
    add("--attention", choices=ATTENTION_CHOICES, default="auto", help="auto: int8 where calibration shows it safe")
    calibration("--calibration-text", type=Path, metavar="FILE", help="UTF-8 text, in place of the built-in text")
    calibration("--no-calibration", action="store_true", help="only round the weights; outliers can break the model")
    add("--json", action="store_true", help=f"print {REPORT_FILE} in place of the summary")


def run(arguments: argparse.Namespace) -> int:
    use_all_cores()
    try:
        with contextlib.suppress(BrokenCheckpoint):  # the report says so, with the figures
            quantize(
                arguments.source,
                arguments.destination,
                arguments.revision,
                attention=arguments.attention,
                calibrate=not arguments.no_calibration,
                calibration_text=arguments.calibration_text,
            )
    except KeyboardInterrupt:
        print("longcat-ascend: interrupted. Run the same command again to resume.", file=sys.stderr)
        return COULD_NOT_RUN
    folder = Path(arguments.destination).expanduser()
    report = read_json(folder / REPORT_FILE)
    print(json.dumps(report, indent=2) if arguments.json else _summary(report, folder))
    return int(report["broken"])


def _summary(report: dict[str, Any], folder: Path) -> str:
    damage, size = report["damage"], sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    lines = [
        f"Wrote {size / 2**30:.2f} GiB of W8A8 weights. The details are in {folder / REPORT_FILE}.",
        f"Activations smoothed: {report['calibration']['smoothed_activations']:,}. "
        f"Groups of modules kept in bfloat16: {len(report['bfloat16'])}. "
        f"In int8 though above tolerance: {len(report['int8_above_tolerance'])}.",
        f"Damage on {damage['tokens']:,} other tokens ({damage['text']}): KL divergence {damage['kl']}, "
        f"top-1 agreement {damage['top1_agreement']:.1%}, indexer agreement {damage['indexer_agreement']:.1%}, "
        f"perplexity {damage['perplexity']} against the original's {damage['original_perplexity']}.",
    ]
    if not report["broken"]:
        return "\n".join([*lines, f"Next: vllm serve {shlex.quote(str(folder))}"])
    verdict = (
        f"The model is BROKEN: the limits are a KL divergence of {MOST_KL}, {MOST_PERPLEXITY_RATIO} times the "
        f"perplexity and an indexer agreement of {LEAST_INDEXER_AGREEMENT:.0%}. "
        "Quantise into a new folder, with --attention bfloat16 and with --calibration-text of your own."
    )
    return "\n".join([*lines, verdict])

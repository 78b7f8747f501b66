"""longcat-ascend demo"""

import argparse
import functools
import importlib
import signal
import time

from longcat_ascend.demo.agreement import TOLERANCE, compare
from longcat_ascend.demo.server import serving
from longcat_ascend.emulator import settings
from longcat_ascend.toy import CONVERSATIONS, toy_checkpoint

_SHOWN = ("introduction", "long", "chinese")
_say = functools.partial(print, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(arguments: argparse.Namespace) -> int:
    importlib.import_module("torch_npu")  # without it, say so now and not from the server's log
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)  # as Ctrl-C, so that the server is stopped
    try:
        return _show()
    except KeyboardInterrupt:
        _say("\nInterrupted. The server has stopped.")
        return 128 + signal.SIGINT


def _show() -> int:
    emulated, start = settings.active(), time.monotonic()

    def tell(stage: str) -> None:
        _say(f"[{time.monotonic() - start:3.0f} s] {stage}")

    tell("getting the toy checkpoint, which the first run builds")
    checkpoint = toy_checkpoint()
    tell(f"starting `vllm serve` on {'an emulated' if emulated else 'your'} NPU, with {checkpoint}")
    answers = []
    with serving(checkpoint, tell) as client:
        if emulated:
            client.start_counting()
        for conversation in CONVERSATIONS:
            if conversation.name in _SHOWN:
                _say(f"\nUser: {conversation.messages[-1]['content']}\nToy:  ", end="")
                answers.append(client.ask(conversation, functools.partial(_say, end="")))
                _say()
        if emulated:
            _say(f"\n{'Fused ops, counted by the emulator':48}{'launches':>10}{'in graphs':>11}")
            for name, launches, in_graphs in client.stop_counting():
                _say(f"  {name:46}{launches:10}{in_graphs:11}")
        else:
            _say("\nCounting the fused ops needs the emulator: longcat-ascend emulate -- longcat-ascend demo")

    agreement = compare(checkpoint, answers)
    _say("\nThe server has stopped. Its bfloat16 answers against the float32 CPU reference, measured:")
    _say(f"  same token          {agreement.same_tokens} of {agreement.tokens}")
    _say(
        f"  mean logprob error  {agreement.error:.4f} "
        f"(tolerance: {TOLERANCE} x {agreement.noise:.4f}, the reference's own in bfloat16)"
    )
    _say("They agree." if agreement.holds else "They DISAGREE. `longcat-ascend check` finds the first layer at fault.")
    return 0 if agreement.holds else 1

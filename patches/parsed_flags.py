"""Target: the parser of vLLM's command line.

Why: a model's config hook cannot see the front end's flags, and the API server is set up only once the weights have
loaded. The model is not known here yet, so a check may act only on a setting of ours.
Goes when: a model's config hook is given the front end's flags.
"""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

TARGETS = ("vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args",)


@functools.cache
def apply(check: Callable[[Namespace], None]) -> None:
    upstream = FlexibleArgumentParser.parse_args

    @functools.wraps(upstream)
    def parse_args(parser: Any, *arguments: Any, **named: Any) -> Namespace:
        flags = upstream(parser, *arguments, **named)
        check(flags)
        return flags

    FlexibleArgumentParser.parse_args = parse_args

"""Target: the step in which vLLM's API server adds its routes, before it reads its front-end flags.

Why: a model's config hook cannot reach those flags or the app, and an endpoint plugin loads only if the user names it.
Without them, a plain `vllm serve` refuses tools and leaves some routes without the key.
Goes when: a model can give the API server its defaults.
"""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

_MODULE = "vllm.entrypoints.launchers.app"
TARGETS = (f"{_MODULE}:register_api_routers",)


def apply(model_type: str, set_up: Callable[[Namespace, Any], None]) -> None:
    if _MODULE in sys.modules:  # else this process serves no HTTP, and is spared the import
        _wrap(model_type, set_up)


@functools.cache
def _wrap(model_type: str, set_up: Callable[[Namespace, Any], None]) -> None:
    module: Any = sys.modules[_MODULE]
    upstream = module.register_api_routers

    def register_api_routers(args: Namespace, app: Any, supported_tasks: Any, model_config: Any = None) -> None:
        # `vllm launch render` passes no config. It has one model, and ours has asked for this patch.
        is_ours = model_config.hf_config.model_type == model_type if model_config else "render" in supported_tasks
        if is_ours:
            set_up(args, app)
        upstream(args, app, supported_tasks, model_config)

    module.register_api_routers = register_api_routers

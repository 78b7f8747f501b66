"""Every change to upstream that no public hook allows.

Each is safe to apply twice and leaves other models alone. Its `TARGETS` lists the upstream names that it relies on, and
README.md is the index. An upstream that a patch was not written for is refused only when our model is loaded.
"""

from typing import Any

from longcat_ascend.errors import UserError
from longcat_ascend.versions import ENGINE


def serves(vllm_config: Any, model_type: str) -> bool:
    return getattr(getattr(vllm_config.model_config, "hf_config", None), "model_type", None) == model_type


def unsupported_upstream(missing: str) -> UserError:
    wanted = " and ".join(f"{package} {version}" for package, version in ENGINE.items())
    return UserError(f"longcat-ascend needs {missing}, which the installed release lacks. Install {wanted}.")

"""What `"method": "mtp"` means for this model."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import MultiModuleMTPSpeculatorConfig

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError
from longcat_ascend.serving.models import LongcatMtp


class MtpConfig(MultiModuleMTPSpeculatorConfig):
    """This drafter runs every step over the same rows, each on its own cache, which is LongCat's rule."""

    @classmethod
    def draft_hf_overrides(cls, spec: Any) -> Callable[[Any], Any]:
        return functools.partial(_as_draft, spec.target_model_config.hf_overrides)

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        super().apply_options(spec)
        spec.use_local_argmax_reduction |= spec.draft_sample_method == "greedy"

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        """Replaces vLLM's warning that a layer is reused: this one was trained so."""
        if (spec.num_speculative_tokens or 0) > LongcatConfig.mtp_steps:
            raise UserError(
                f"num_speculative_tokens is {spec.num_speculative_tokens}, but the MTP head has "
                f"{LongcatConfig.mtp_steps} steps. Use 1 to {LongcatConfig.mtp_steps}."
            )


def _as_draft(target_overrides: Any, hf_config: Any) -> Any:
    if callable(target_overrides):
        hf_config = target_overrides(hf_config)
    hf_config.update({"architectures": [LongcatMtp.__name__], "n_predict": LongcatConfig.mtp_steps})
    return hf_config

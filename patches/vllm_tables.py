"""Target: three lookup tables of vLLM, which gain an entry under our own names.

Why: vLLM has no call to register a model's config hook, its size convertor, or its meaning of `"method": "mtp"`.
Goes when: it has.
"""

from vllm.model_executor.models import config as model_hooks
from vllm.transformers_utils import model_arch_config_convertor as convertors
from vllm.v1.worker.gpu.spec_decode import speculator_config

from longcat_ascend.checkpoint.config import ARCHITECTURE
from longcat_ascend.patches import unsupported_upstream

TARGETS = (
    "vllm.model_executor.models.config:MODELS_CONFIG_MAP",
    "vllm.transformers_utils.model_arch_config_convertor:MODEL_ARCH_CONFIG_CONVERTORS",
    "vllm.v1.worker.gpu.spec_decode.speculator_config:_CONFIG_BY_TARGET_MODEL_TYPE",
)


def apply(model_type: str, hook: type, convertor: type, speculator: str) -> None:
    model_hooks.MODELS_CONFIG_MAP[ARCHITECTURE] = hook
    convertors.MODEL_ARCH_CONFIG_CONVERTORS[model_type] = convertor
    if not hasattr(speculator_config, "_CONFIG_BY_TARGET_MODEL_TYPE"):
        raise unsupported_upstream("vLLM's table of speculator configs by target model")
    speculator_config._CONFIG_BY_TARGET_MODEL_TYPE.setdefault("mtp", {})[model_type] = speculator

"""The device in this process, with no engine on it."""

import contextlib

from longcat_ascend.accuracy import engine_options as options
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.synthetic import preset_config, write_sparse
from longcat_ascend.spec.engine import EngineSpec

SMALL = LongcatConfig.from_dict(preset_config("small"))


def engine_options(folder):
    return options.engine_options(EngineSpec(draft_tokens=3), write_sparse(folder, preset_config("small")), SMALL, 200)


@contextlib.contextmanager
def as_in_a_worker(folder):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm_ascend.utils import enable_custom_op

    vllm_config = EngineArgs(**engine_options(folder)).create_engine_config()
    enable_custom_op()
    with set_current_vllm_config(vllm_config):
        yield vllm_config

"""Target: vLLM's choice of "breakable" graphs, its way to capture prefills without torch.compile.

Why: the only switch is an environment variable, which would reach every model in the process. Our model never breaks
a graph, so each of its prefills is one plain graph, like a decode step's.
Goes when: vLLM keeps a `use_breakable_cudagraph` that a model's config hook has set.
"""

import functools

from vllm.config import CUDAGraphMode, VllmConfig

from longcat_ascend.patches import serves

TARGETS = ("vllm.config:VllmConfig._maybe_enable_breakable_cudagraph",)


@functools.cache
def apply(model_type: str) -> None:
    upstream = VllmConfig._maybe_enable_breakable_cudagraph

    def choose(config: VllmConfig) -> bool:
        if not serves(config, model_type):
            return upstream(config)
        graphs = config.compilation_config
        graphs.use_breakable_cudagraph = graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        return graphs.use_breakable_cudagraph

    VllmConfig._maybe_enable_breakable_cudagraph = choose

"""Which steps are captured in graphs, unless the user chooses."""

from vllm.config import CompilationMode, CUDAGraphMode, ParallelConfig, VllmConfig

# Each graph costs start-up time and device streams, and a padded row costs little beside reading the weights.
# Attention does pay for padding, in waves of one query a core; six requests with their drafts fill a wave.
_GRAPH_BATCH_SIZES = (1, 2, 4, 6, 12, 18, 24, 32, 36, 48, 72, 96, 144, 192, 256, 384, 512)
_GRAPH_PREFILL_SIZES = (64, 128, 256, 512, 768, 1024, 1536, 2048)
_GRAPH_TOKENS_A_RANK = 256
_LARGEST_SHARDED_PREFILL = 256  # a larger step fetches a sharded KV cache's pages, whose number no graph can vary
_UNSET = (None, None)  # a list of sizes, and its maximum


def default_to_graphs(vllm_config: VllmConfig) -> None:
    graphs, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
    graphs.mode = CompilationMode.NONE
    if graphs.cudagraph_mode is None and vllm_config.optimization_level > 0:
        with_prefills = allows_prefill_graphs(vllm_config)
        graphs.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE if with_prefills else CUDAGraphMode.FULL_DECODE_ONLY
    if (graphs.cudagraph_capture_sizes, graphs.max_cudagraph_capture_size) != _UNSET:  # these set both kinds
        return
    if (graphs.decode_cudagraph_capture_request_sizes, graphs.max_decode_cudagraph_capture_requests) == _UNSET:
        graphs.decode_cudagraph_capture_request_sizes = _up_to(scheduler.max_num_seqs, _GRAPH_BATCH_SIZES)
    prefill_sizes = (graphs.prefill_cudagraph_capture_token_sizes, graphs.max_prefill_cudagraph_capture_tokens)
    if prefill_sizes == _UNSET and graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE:
        largest = min(scheduler.max_num_batched_tokens, _largest_prefill(vllm_config.parallel_config))
        graphs.prefill_cudagraph_capture_token_sizes = [size for size in _GRAPH_PREFILL_SIZES if size <= largest]


def _largest_prefill(parallel: ParallelConfig) -> int:
    """A longer step keeps the device busier than the host, and gains from dense attention, which no graph can hold."""
    if parallel.decode_context_parallel_size > 1:
        return _LARGEST_SHARDED_PREFILL
    return _GRAPH_TOKENS_A_RANK * max(parallel.tensor_parallel_size, 2)


def _up_to(most: int, sizes: tuple[int, ...]) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def allows_prefill_graphs(config: VllmConfig) -> bool:
    """If a data-parallel decode step falls into a prefill graph, vLLM's drafter fails an assertion on an idle rank."""
    return config.speculative_config is None or config.parallel_config.data_parallel_size == 1

"""What each traced launch has to compute and move. Ours and the baselines' all pass through here."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from longcat_ascend.bench import attention_work
from longcat_ascend.bench.attention_work import WRITTEN_CACHES
from longcat_ascend.bench.operands import by_name, dtype_name, rows, size, traffic
from longcat_ascend.emulator.trace import Event
from longcat_ascend.errors import UserError
from longcat_ascend.spec import op_times
from longcat_ascend.spec.chips import Chip
from longcat_ascend.spec.op_times import COLLECTIVES, Price, Work
from longcat_ascend.spec.routing import Routing

OUTPUT_WAIT = "vllm.output"  # the label of vLLM's one wait for a step's tokens

_MATMULS = {  # the kind, and the names of the two operands
    "mm": ("matmul", "self", "mat2"),
    "addmm": ("matmul", "mat1", "mat2"),
    "npu_quant_matmul": ("matmul", "x1", "x2"),
    "bmm": ("batched matmul", "self", "mat2"),
    "baddbmm": ("batched matmul", "batch1", "batch2"),
    "npu_transpose_batchmatmul": ("batched matmul", "input", "weight"),
}
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}
_SCATTERS = ("scatter", "index_put", "index_copy", "index_add", "index_fill")
_FILLS = {"copy", "fill", "zero", "arange"}
_MOVES = {"cat", "stack", "clone", "constant_pad_nd", "repeat", "flip", "roll", "masked_fill", "floor_divide"}
_MOVES |= {"tril", "triu", "where", "_local_scalar_dense"}
_SORTS = {"sort", "topk", "npu_top_k_top_p"}
# One pass over their operands.
_FUSED = {"sum", "mean", "any", "all", "max", "min", "amax", "amin", "argmax", "argmin", "cumsum", "searchsorted"}
_FUSED |= {"_softmax", "_log_softmax", "native_layer_norm", "repeat_interleave", "exponential", "nonzero"}
_FUSED |= {"npu_rms_norm", "npu_add_rms_norm", "npu_add_rms_norm_bias", "npu_add_rms_norm_cast", "npu_swiglu"}
_FUSED |= {"npu_dynamic_quant", "npu_dynamic_block_quant", "npu_add_rms_norm_dynamic_quant", "npu_swiglu_quant"}
_FUSED |= {"npu_rms_norm_dynamic_quant", "npu_dequant_swiglu_quant", "npu_interleave_rope", "npu_rotary_mul"}
_FUSED |= {"npu_attention_update", "npu_moe_re_routing", "npu_format_cast", "npu_clipped_swiglu"}
_PROMOTING = {"add", "sub", "mul", "div", "addcmul", "remainder", "maximum", "minimum", "where"}
_PROMOTING |= {"eq", "ne", "lt", "le", "gt", "ge"}


@dataclass(frozen=True)
class Op:
    kind: str  # launch, replay, record, wait, sync, or python for the host's own work
    name: str = ""
    label: str = ""
    stream: int = 0
    in_graph: bool = False
    host_seconds: float = 0  # none inside a graph, nor for a copy or cast that another op launches for itself
    work: Work | None = None
    price: Price = Price(0, 0, 0, 0)
    event: int = 0

    @property
    def seconds(self) -> float:
        """On the device, with nothing beside it."""
        return self.price.seconds

    @property
    def is_collective(self) -> bool:
        return self.work is not None and self.work.kind in COLLECTIVES


def ops_of(events: Iterable[Event], routing: Routing, chip: Chip) -> list[Op]:
    experts = _Experts(routing)
    return [op for event in events for op in _ops(event, experts, chip)]


def _ops(event: Event, experts: "_Experts", chip: Chip) -> Iterator[Op]:
    name, label = event.name.rpartition("::")[2], event.label[-1] if event.label else "vllm.graph"
    op = Op(event.kind, name, label, event.stream, event.in_graph, _host_seconds(event, label))
    if event.kind not in ("kernel", "collective"):
        yield replace(op, event=event.scalars.get("event", 0))
        return
    limit = event.cores[0] if event.cores else None
    launches = [(replace(op, name=f"{what} for {name}", host_seconds=0), work) for what, work in _implicit(event, name)]
    for launch, work in (*launches, (op, _work(event, name.rstrip("_"), experts, limit or chip.cube_cores))):
        work = replace(work, cube_cores=limit)
        yield replace(launch, kind="launch", work=work, price=op_times.price(work, chip))


def _host_seconds(event: Event, label: str) -> float:
    if event.in_graph or event.kind not in ("kernel", "collective", "replay"):
        return 0
    if event.name.startswith("_C_ascend::"):
        return op_times.CUSTOM_CALL_SECONDS
    if event.name.startswith("triton::"):
        return op_times.TRITON_CALL_SECONDS
    return op_times.CALL_SECONDS if label.startswith("vllm.") else op_times.MODEL_CALL_SECONDS


def _implicit(event: Event, name: str) -> Iterator[tuple[str, Work]]:
    """torch_npu's kernels take dense operands of one dtype, so their wrappers copy or cast the others first."""
    if event.name.startswith(("triton::", "copy::")) or name == "copy_":
        return
    in_place = {*WRITTEN_CACHES, *(operand.name for operand in event.outputs if _is_scatter(name))}
    if name in _MATMULS:
        in_place.add(_MATMULS[name][2])  # a weight is strided only by a transpose, which a matmul reads as it is
    if name in _GATHERS:
        in_place.add("self")
    for operand in (*event.inputs, *event.outputs):
        if not operand.contiguous and operand.name not in in_place:
            yield "copy", Work("elementwise", 2 * size([operand]))
    if name.rstrip("_") in _PROMOTING:
        values = [operand for operand in event.inputs if operand.shape and operand.name != "condition"]
        common = functools.reduce(torch.promote_types, (operand.dtype for operand in values), torch.bool)
        for operand in values:
            if operand.dtype != common:
                yield "cast", Work("elementwise", size([operand, replace(operand, dtype=common)]))


def _work(event: Event, name: str, experts: "_Experts", cores: int) -> Work:
    if event.kind == "collective" and name in COLLECTIVES:
        message, group, span = (event.scalars[key] for key in ("bytes", "group_size", "group_span"))
        return Work(name, message, message_bytes=message, group_size=group, group_span=span)
    if event.name.startswith("copy::"):
        return Work("elementwise", host_bytes=size(event.outputs))
    if event.name.startswith("triton::"):
        return _triton(event, name)
    if name in _MATMULS:
        return _matmul(event, name)
    if "grouped_matmul" in name:
        return experts.grouped_matmul(event)
    if "moe_init_routing" in name:
        return experts.route(event)
    if "mla_prolog" in name:
        return attention_work.prolog(event)
    if "lightning_indexer" in name:
        return attention_work.indexer(event)
    if "sparse_flash_attention" in name:
        return attention_work.sparse_attention(event, cores)
    if "fused_infer_attention_score" in name:
        return attention_work.dense_attention(event)
    if name in ("npu_moe_token_unpermute", "npu_moe_finalize_routing") or "group_index" in by_name(event):
        return experts.on_routed_rows(event)
    return _vector(event, name)


def _vector(event: Event, name: str) -> Work:
    if name in _GATHERS:
        return Work("fused vector", size(event.inputs[1:]) + 2 * size(event.outputs), rows=rows(event.outputs[0]))
    if _is_scatter(name):
        return Work("fused vector", 2 * size(event.inputs[1:]), rows=rows(event.inputs[-1]))
    if name == "npu_kv_rmsnorm_rope_cache":
        new = by_name(event)["kv"]
        return Work("fused vector", traffic(event, WRITTEN_CACHES) + size([new]), rows=rows(new))
    if name in _FILLS:
        return Work("elementwise", size(o for o in event.inputs if o.name != "self") + size(event.outputs))
    if name in _MOVES or _is_pointwise(name):
        return Work("elementwise", traffic(event))
    if "moe_gating_top_k" in name:
        return Work("gating", traffic(event), rows=rows(event.inputs[0]))
    if name in _SORTS:
        return _sort(event)
    if name in _FUSED:
        return Work("fused vector", traffic(event), rows=rows((event.outputs or event.inputs)[0]))
    raise UserError(f"The cost model has no price for {event.name}. Give it one in longcat_ascend/bench/work.py.")


def _sort(event: Event) -> Work:
    """The vector cores merge four runs in each pass."""
    values = event.inputs[0]
    return Work("fused vector", traffic(event) * math.ceil(math.log(values.shape[-1] + 1, 4)), rows=rows(values))


@functools.cache
def _is_pointwise(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    return op is not None and any(torch.Tag.pointwise in getattr(op, overload).tags for overload in op.overloads())


def _is_scatter(name: str) -> bool:
    return any(word in name for word in _SCATTERS)


def _matmul(event: Event, name: str) -> Work:
    kind, *names = _MATMULS[name]
    left, right = (by_name(event)[key] for key in names)
    kind = "float32 matmul" if kind == "matmul" and right.dtype == torch.float32 else kind
    return Work(kind, traffic(event), 2 * math.prod(event.outputs[0].shape) * left.shape[-1], dtype_name(right))


def _triton(event: Event, name: str) -> Work:
    floats = [operand for operand in event.inputs if operand.dtype.is_floating_point and "cache" not in operand.name]
    if "host_uva" in name:  # it fills its output from mapped host memory
        return Work("fused vector", size(floats), host_bytes=size(floats))
    if "sort" in name:
        return _sort(event)
    if "bytes_loaded" in event.scalars:
        return Work("fused vector", event.scalars["bytes_loaded"] + event.scalars["bytes_stored"])
    return Work("fused vector", size(floats), rows=max(map(rows, floats), default=1))  # the emulator did not run it


class _Experts:
    """A trace has no data, so all its tokens pick the same experts. These ops are priced for `routing` instead."""

    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self.tokens: float | None = None  # of the latest routing op
        self.routed_rows = math.inf

    def route(self, event: Event) -> Work:
        """It sorts every pick, but copies rows only for the experts in its active range."""
        given, routed = by_name(event), event.outputs[0]
        self.tokens = rows(given["x"])
        first, last = event.scalars.get("active_expert_range") or (0, self.routing.choices)
        self.routed_rows = self.routing.rows(self.tokens, min(last - first, self.routing.choices))
        unwritten = size([routed]) * max(1 - self.routed_rows / rows(routed), 0)
        sort = 2 * size([given["expert_idx"]]) * math.log(self.tokens * self.routing.picks + 1, 4)
        return Work("routing", traffic(event) - unwritten + sort, rows=self.tokens)

    def on_routed_rows(self, event: Event) -> Work:
        """For an op that knows which rows are in use. Unpermuting skips those of weight 0 (moe_token_unpermute.h)."""
        held = rows(event.inputs[0])
        long = size(operand for operand in (*event.inputs, *event.outputs) if rows(operand) == held)
        return Work("fused vector", traffic(event) - long * max(1 - self.routed_rows / held, 0), rows=held)

    def grouped_matmul(self, event: Event) -> Work:
        """Only the rows of this rank's real experts are computed, and idle experts' weights are not read."""
        given = by_name(event)
        count, weight = rows(given["x"]), given["weight"]
        tokens, held = self.tokens or count / self.routing.picks, weight.shape[0]
        computed = min(self.routing.rows(tokens, held), count)
        weights = size(operand for operand in event.inputs if operand.name in ("weight", "scale", "weight_scale"))
        moved = weights * self.routing.experts_read(tokens, held) / held + (traffic(event) - weights) * computed / count
        flops = 2 * computed * math.prod(weight.shape[1:])
        return Work("grouped matmul", moved, flops, dtype_name(weight), groups=held)

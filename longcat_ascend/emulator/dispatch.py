"""Turn each torch op on the device into a launch of its CPU kernel, on host aliases of the same memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from longcat_ascend.emulator import ai_cpu, formats, lifetimes, native, ordering, shadowing, shapes_only, streams
from longcat_ascend.emulator.launch import Launch, Named, host_argument

aten = torch.ops.aten

# The host has to see values to give these a result, or its shape.
_VALUE_DEPENDENT = {
    f"aten::{name}"
    for name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique", "_unique2")
} | {"aten::unique_dim", "aten::unique_consecutive"}
# Vendor ops write these arguments without saying so in their schemas.
_CACHES = {"k_cache", "ckv_cache", "kv_cache", "kr_cache"}
# One kernel each on the device, where torch's generic versions take several.
_WHOLE = (aten.native_layer_norm.default, aten.index.Tensor, aten.constant_pad_nd.default, aten.repeat.default)
# A card sums these in float32. So does a CPU, but 250 times as slowly unless it has bfloat16 instructions.
_MATMULS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")}
_HALVES = ({torch.bfloat16}, {torch.float16})
_LAZY_ZEROS_FROM = 4 << 20


def _map(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [_map(item, function) for item in value]
    return value


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(value, found.append)
    return found


@functools.cache
class _Signature:
    def __init__(self, op: OpOverload) -> None:
        arguments = op._schema.arguments
        self.name = op._schema.name
        shadowing.refuse_if_shadowed(self.name)
        self.names = [a.name for a in arguments]
        self.written = {a.name for a in arguments if a.is_write or a.name in _CACHES}
        self.only_written = {a.name for a in arguments if a.is_out}
        self.results = len(op._schema.returns)
        # Python is handed `x % 2` with a number for its second tensor, which few ops will take back.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(op._opname.split(".")[0])
        self.no_numbers = {a.name for a in arguments if isinstance(a.type, torch.TensorType) and not takes_numbers}


class _Call:
    """One call of an op, with its arguments moved to the host."""

    def __init__(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> None:
        self.op, self.signature = op, _Signature(op)
        self.name = self.signature.name
        self.inputs: Named = []
        self.outputs: Named = []
        self.scalars: dict[str, Any] = {}
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []  # host alias, device tensor
        self.sync_cause = self.name if self.name in _VALUE_DEPENDENT else None
        if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
            self.sync_cause = self.name
        self.args = [self._argument(name, value) for name, value in zip(self.signature.names, args, strict=False)]
        self.kwargs = {name: self._argument(name, value) for name, value in kwargs.items()}

    def _argument(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(name, value)
        if isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value):
            return [item if item is None else self._tensor(name, item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        self.scalars[name] = value
        is_number = name in self.signature.no_numbers and value is not None
        return torch.tensor(value, device="cpu") if is_number else value

    def _tensor(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_index = name == "indices" and self.name in ("aten::index", "aten::_index_put_impl_")
        if is_index and tensor.dtype == torch.bool:
            self.sync_cause = "boolean mask index"
        if tensor.is_cpu and tensor.dim() == 0 and name not in self.signature.written:
            return tensor.clone()  # passed by value, so a graph keeps today's
        if tensor.is_cpu and is_index:
            self.sync_cause = "host index tensor"
            return tensor
        host = host_argument(self.name, name, tensor)
        self.pairs.append((host, tensor))
        if name in self.signature.written:
            self.outputs.append((name, host))
        if name not in self.signature.only_written:
            self.inputs.append((name, host))
        return host

    def compute(self) -> Any:
        if self.op is aten.zero_.default or (self.op is aten.fill_.Scalar and self.args[1] == 0):
            target = self.args[0]
            if target.nbytes >= _LAZY_ZEROS_FROM and target.is_contiguous():  # a KV cache costs RAM only once used
                native.zero_lazily(target)
                return target
        if self.op._overloadname == "out" and self.name in _MATMULS and self._dtypes() in _HALVES:
            return self._matmul_in_float32(**self.kwargs)
        return self.op(*self.args, **self.kwargs)

    def _dtypes(self) -> set[torch.dtype]:
        return {host.dtype for _, host in self.inputs + self.outputs}

    def _matmul_in_float32(self, out: torch.Tensor, **factors: Any) -> torch.Tensor:
        product = self.op.overloadpacket(*_map(self.args, torch.Tensor.float), **factors)
        return out.resize_(product.shape).copy_(product)

    def allocate_results(self) -> Any:
        """What compute() would return, with nothing computed: shapes come from the op's Meta kernel."""
        in_place = self.op.namespace == "aten" and len(self.outputs) == self.signature.results == 1
        if in_place and (only := self.outputs[0][1]).numel():  # torch has already sized it
            return only
        hosts: dict[int, torch.Tensor] = {}

        def to_meta(host: torch.Tensor) -> torch.Tensor:
            meta = _empty_like(host, "meta")
            hosts[id(meta)] = host
            return meta

        def from_meta(meta: torch.Tensor) -> torch.Tensor:
            if id(meta) not in hosts:
                return native.host_alias(_empty_like(meta, "npu"))
            host = hosts[id(meta)]
            return host if host.shape == meta.shape else host.set_(native.host_alias(_empty_like(meta, "npu")))

        args, kwargs = _map(self.args, to_meta), {name: _map(value, to_meta) for name, value in self.kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return _map(self.op(*args, **kwargs), from_meta)

    def compute_into(self, fixed: list[torch.Tensor]) -> None:
        for buffer, result in zip(fixed, _tensors(self.compute()), strict=True):
            if buffer.shape != result.shape:
                raise RuntimeError(f"{self.name} gave shape {result.shape} in a replay, {buffer.shape} when captured")
            if buffer is not result:
                buffer.copy_(result)

    def to_device(self, result: torch.Tensor) -> torch.Tensor:
        memory = result.untyped_storage()
        for host, tensor in self.pairs:
            if host is result:
                resized = tensor.shape != host.shape  # an out= argument
                return tensor.set_(native.adopt(host)) if resized else tensor
        for host, tensor in self.pairs:
            if host.untyped_storage() is memory:
                return tensor.as_strided(result.shape, result.stride(), result.storage_offset())
        self.outputs.append(("", result))
        return native.adopt(result)


def _empty_like(model: torch.Tensor, device: str) -> torch.Tensor:
    tensor = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=device)
    if (acl_format := formats.get_format(model)) != formats.ND:
        formats.set_format(tensor, acl_format)
    return tensor


def _nothing() -> None:
    pass


def _launch(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        call = _Call(op, args, kwargs)
        if call.sync_cause:
            streams.host_sync(call.sync_cause)
        skipped = not call.sync_cause and shapes_only.skips_op(op, call.inputs + call.outputs)
        work: Callable[[], None] = _nothing
        if skipped or streams.capture:
            results = call.allocate_results()
            if skipped:
                shapes_only.stand_in_for(_tensors(results))
            else:
                work = functools.partial(call.compute_into, _tensors(results))
        else:
            results = call.compute()
        results = _map(results, call.to_device)
        call.pairs.clear()
        if streams.capture:
            ai_cpu.refuse_in_a_graph(call.name, call.outputs)
        Launch(call.name, work, call.inputs, call.outputs, call.scalars).submit()
        if call.sync_cause:
            _finish_stream()
        return tuple(results) if call.signature.results > 1 else results


def _finish_stream() -> None:
    ordering.host_waits(ordering.now(native.current_stream()))


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        name = "copy::to_device" if source.is_cpu else "copy::to_host" if target.is_cpu else "aten::copy_"
        crosses = source.is_cpu or target.is_cpu
        if crosses and not non_blocking:
            streams.host_sync(f"blocking {name}")
        elif crosses and not (source if source.is_cpu else target).is_pinned():
            streams.host_sync(f"pageable {name}")
        read, written = (native.host_alias(t) if t.is_cpu else host_argument(name, "", t) for t in (source, target))
        read.expand_as(written)  # refuses unequal shapes even when nothing is copied now
        inputs, outputs = [("src", read)], [("self", written)]

        def work() -> None:
            written.copy_(read)

        Launch(name, _nothing if shapes_only.skips_data(outputs) else work, inputs, outputs, {}).submit()
        if crosses and not non_blocking:
            _finish_stream()
        return target


_fallback, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_launch, "PrivateUse1")
_aten.impl("_copy_from", _copy, "PrivateUse1")
_aten.impl("record_stream", lifetimes.record_stream, "PrivateUse1")
for _op in _WHOLE:
    _aten.impl(_op, functools.partial(_launch, _op), "PrivateUse1")

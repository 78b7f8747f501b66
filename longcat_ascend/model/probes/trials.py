"""The uses of ops on which the vendor's documents disagree or are silent, each through the block that makes it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch_npu
from vllm.utils.torch_utils import set_default_torch_dtype

from longcat_ascend.comparison import Measure
from longcat_ascend.model.attention import Attention
from longcat_ascend.model.indexer import Indexer
from longcat_ascend.model.layers import AddNorm, Mlp, Quantized
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.paths import Paths, variable
from longcat_ascend.model.probes.rig import Rig, Setup
from longcat_ascend.model.streams import Beside
from longcat_ascend.ngram import NgramHash

_NARROW = 128  # for a width that the op in doubt never sees


class Outcome(NamedTuple):
    measures: list[Measure]
    fault: str  # empty if it passed


@dataclass(frozen=True)
class Trial:
    name: str
    block: str
    run: Callable[[Setup, str], list[Measure]]
    settings: tuple[str, ...] = ()  # the fields of Paths that it depends on

    def attempt(self, setup: Setup) -> Outcome:
        try:  # vLLM builds a model with the NPU and the model's dtype as torch's defaults
            with torch.device("cpu"), set_default_torch_dtype(torch.float32), torch.no_grad():
                measures = self.run(setup, self.block)
        except Exception as error:  # an op may refuse in any way
            return Outcome([], f"{self.name} raised {type(error).__name__}: {str(error).strip()[:300]}")
        wrong = next((measure for measure in measures if measure.excess() > 1), None)
        if wrong is None:
            return Outcome(measures, "")
        symptom = wrong.symptom or f"error {wrong.errors.mean():.2g}, noise {wrong.noise.mean():.2g}"
        return Outcome(measures, f"{self.name} is wrong in its {wrong.aspect} ({symptom})")

    def alternatives(self, paths: Paths, keep: Sequence[str] = ()) -> Iterator[Paths]:
        """`paths`, then with ever more of this trial's settings switched off."""
        free = [name for name in self.settings if getattr(paths, name) and name not in keep]
        for count in range(len(free) + 1):
            for names in itertools.combinations(free, count):
                yield replace(paths, **dict.fromkeys(names, False))


def switches(wanted: Paths, other: Paths) -> str:
    """The settings that turn one into the other."""
    return " ".join(f"{variable(name)}=off" for name, is_on in vars(wanted).items() if is_on != getattr(other, name))


def _selection(setup: Setup, block: str) -> list[Measure]:
    """Small pages and the real top-K; first chunks with more queries than ranked keys; float32 gates; slot -1."""
    lengths = [setup.config.index_topk + 48, 24]
    rig = Rig(setup, lengths, hidden_size=_NARROW, q_lora_rank=_NARROW, n_routed_experts=1)
    indexer, x, latent = rig.build(Indexer, block), rig.random(_NARROW), rig.random(_NARROW)
    chosen = [
        indexer(rig.on_device(latent[rows]), indexer.remember(rig.on_device(x[rows]), step), step)[:, 0]
        for step, rows in rig.steps()
    ]
    return [rig.judge.selection(block, lengths, x, latent, rig.in_order(*chosen)), rig.stray_writes(block)]


def _attention(setup: Setup, block: str) -> list[Measure]:
    """The real hidden size and this card's heads; scales folded into the gains; slot -1; keys in any order."""
    config, lengths = setup.config, [150 if setup.thorough else 12, 7]
    sizes = {"index_n_heads": 1, "index_topk": max(config.index_topk, *lengths), "n_routed_experts": 1}
    rig = Rig(setup, lengths, num_attention_heads=config.num_attention_heads // setup.cards, **sizes)
    attention, x = rig.build(Attention, block, has_indexer=True), rig.random(config.hidden_size)
    selection = (rig.positions[:, None] - 2 * torch.arange(rig.config.index_topk)).clamp(min=-1).int()
    outputs, latents = [], []

    def in_place_of_the_indexer(_: Any, inputs: tuple, __: Any) -> torch.Tensor:
        latent = inputs[0]
        latents.append(latent.codes.cpu() * latent.scales.cpu()[:, None] if isinstance(latent, Quantized) else latent)
        return given

    assert attention.indexer
    attention.indexer.register_forward_hook(in_place_of_the_indexer)
    for step, rows in rig.steps():
        given = rig.on_device(selection[rows, None])
        outputs.append(attention(rig.on_device(x[rows]), step)[0])
    return [
        rig.judge.query_latent(block, x, rig.in_order(*latents)),
        rig.judge.attention(block, lengths, x, selection, rig.in_order(*outputs)),
        rig.stray_writes(block),
    ]


def _hash(setup: Setup, block: str) -> list[Measure]:
    """Exact int64 products, sums and remainders, far above 2^32; and an EOS at each distance."""
    config, hashed = setup.config, NgramHash(setup.config)
    shape, generator = (64, config.oe_neighbor_num), torch.Generator().manual_seed(0)
    windows = torch.randint(config.vocab_size // 2, config.vocab_size, shape, generator=generator)
    windows.fill_diagonal_(config.eos_token_id)
    expected = hashed(windows)
    is_wrong = (hashed.to(setup.device)(windows.to(setup.device)).cpu() != expected).any(dim=1)
    errors, noise = torch.where(is_wrong, torch.inf, 0.0), torch.full((len(windows),), setup.precision.least_noise)
    return [Measure(block, "rows", errors, noise, "they differ from the CPU's")]


def _experts(setup: Setup, block: str, **sizes: int) -> list[Measure]:
    """Gating that must not renormalise; groups that end before the rows do; a batch of only identity experts."""
    rig = Rig(setup, [8], **sizes or {"hidden_size": _NARROW, "expert_ffn_hidden_size": _NARROW // 2})
    moe, x, config = rig.build(Moe, block), rig.random(rig.config.hidden_size), rig.config

    def measure() -> list[Measure]:
        weights, experts = moe.router(rig.on_device(x))
        return rig.judge.moe(block, x, weights.cpu(), experts.cpu(), moe(rig.on_device(x)).cpu().float())

    mixed = measure()
    bias: Any = rig.judge.exact.get_submodule(f"{block}.router").bias
    bias[config.n_routed_experts :] += 2  # more than any probability
    moe.router.bias.copy_(bias)
    return mixed + [replace(m, aspect=f"{m.aspect} with only identity experts") for m in measure()]


def _wide_experts(setup: Setup, block: str) -> list[Measure]:
    """A few experts of the real size."""
    return _experts(setup, block, n_routed_experts=4, zero_expert_num=4, moe_topk=2)


def _second_stream(setup: Setup, block: str) -> list[Measure]:
    """A graph that forks to a second stream and joins it again, replayed on new input."""
    if not setup.paths.second_stream:
        return []
    rig = Rig(setup, [_NARROW], n_routed_experts=1)
    x = rig.random(_NARROW)
    given = rig.on_device(torch.zeros_like(x))

    def forked() -> torch.Tensor:
        doubled = given * 2
        return given + Beside(lambda: doubled @ doubled, overlap=True).result()

    forked()
    graph = torch_npu.npu.NPUGraph()
    torch_npu.npu.synchronize()
    with torch_npu.npu.stream(torch_npu.npu.Stream()):  # torch_npu.npu.graph would first collect garbage, which is slow
        graph.capture_begin()
        try:
            output = forked()
        finally:
            graph.capture_end()
    given.copy_(rig.on_device(x))
    graph.replay()
    found = output.cpu().float()
    graph.reset()
    return [rig.judge.values(block, "output", found, lambda _: x + 4 * x @ x)]


def _dense(setup: Setup, block: str) -> list[Measure]:
    """Nothing here is in doubt; `check` tries it so that no op of the model goes untried."""
    rig = Rig(setup, [8], ffn_hidden_size=setup.config.ffn_hidden_size // setup.cards, n_routed_experts=1)
    update, residual = (rig.random(setup.config.hidden_size) for _ in range(2))
    x, _ = rig.build(AddNorm, "norm")(rig.on_device(update), rig.on_device(residual))
    normed, output = x.cpu().float(), rig.build(Mlp, block)(x).cpu().float()
    return [
        rig.judge.values(block, "norm", normed, lambda model: model.norm(update + residual), within=""),
        rig.judge.values(block, "output", output, lambda module: module(normed)),
    ]


DOUBTFUL = (
    Trial("the n-gram hash", "embedding", _hash),
    Trial("the indexer", "layers.0.self_attn.0.indexer", _selection, ("page_shift", "float32_gates", "split_tokens")),
    Trial("attention", "layers.0.self_attn.0", _attention, ("prolog", "split_tokens")),
    Trial("the MoE", "layers.0.mlp", _experts),
    Trial("a second stream", "layers.0.mlps.1", _second_stream, ("second_stream",)),
)
EVERY = (*DOUBTFUL, Trial("a wide MoE", "layers.0.mlp", _wide_experts), Trial("the MLP", "layers.0.mlps.0", _dense))

"""A vLLM worker that can write down what each block computed.

Hooks copy the blocks' results into fixed buffers. The copies are captured with the graphs, so a replayed step is
recorded like an eager one, and one engine start serves for both.
"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import torch
import vllm_ascend.ops  # noqa: F401  # entered from our model, its modules import each other in a circle
from safetensors.torch import save_file
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm_ascend.worker.worker import NPUWorker

from longcat_ascend.accuracy.recording import MAIN, MTP
from longcat_ascend.model.attention.indexer import Indexer
from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.moe import Moe, Router
from longcat_ascend.patches import check_switches


class Taps:
    """The buffers of the main model, or of the MTP head, by "<module path>:<what>"."""

    def __init__(self, model: nn.Module, max_tokens: int) -> None:
        self.max_tokens, self.count, self.prefix, self.ran_eagerly = max_tokens, 0, "", False
        self.buffers: dict[str, Tensor] = {}
        self.partial_sums: set[str] = set()
        for path, module in model.named_modules():
            module.register_forward_hook(partial(self._tap, path))
        model.register_forward_pre_hook(self._begin)

    def _begin(self, _: nn.Module, inputs: tuple) -> None:
        self.ran_eagerly = True  # a replay runs no Python
        self.count = len(inputs[0])
        self.prefix = f"{inputs[2]}." if isinstance(inputs[2], int) else ""  # the MTP head's step

    def _tap(self, path: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        keep = partial(self._keep, path)
        if path == "embedding":
            keep("output", output)
        elif isinstance(module, AddNorm):
            # A norm that quantises is judged with the MLP that reads its codes.
            keep("output", output[0] if isinstance(output[0], Tensor) else module.norm(output[1]))
            keep("sum", output[1])
        elif isinstance(module, Attention):
            keep("output", output[0])
        elif (isinstance(module, Mlp | Moe) and ".experts." not in path) or path == "eh_proj":
            keep("output", output, is_partial=True)
        elif isinstance(module, Router):
            keep("weights", output[0])
            keep("experts", output[1])
        elif isinstance(module, Indexer):
            latent = inputs[0]
            keep("latent", latent if isinstance(latent, Tensor) else latent.codes.float() * latent.scales[:, None])
            keep("selection", output[:, 0])

    def _keep(self, path: str, what: str, rows: Tensor, is_partial: bool = False) -> None:
        name = f"{self.prefix}{path}:{what}"
        if name not in self.buffers:  # in the warm-up, which precedes every capture
            self.buffers[name] = rows.new_zeros(self.max_tokens, rows.shape[1])
            self.partial_sums |= {name} if is_partial else set()
        if len(rows) < self.count:  # this rank holds only its own run of the step's tokens
            rows = get_tp_group().all_gather(rows.contiguous(), dim=0)
        self.buffers[name][: self.count].copy_(rows[: self.count])

    def read(self, count: int) -> dict[str, Tensor]:
        """Every rank must call this. The sums take the CPU's route, so that a faulty collective does not blur them."""
        found = {name: buffer[:count].cpu() for name, buffer in self.buffers.items()}
        if get_tp_group().world_size > 1:
            for name in sorted(self.partial_sums):
                total = found[name].float()
                torch.distributed.all_reduce(total, group=get_tp_group().cpu_group)
                found[name] = total.to(found[name].dtype)
        return found


class RecordingWorker(NPUWorker):
    folder: str | None = None
    steps = replays = 0

    def load_model(self) -> None:
        super().load_model()
        runner, max_tokens = self.model_runner, self.vllm_config.scheduler_config.max_num_batched_tokens
        self.taps = {MAIN: Taps(runner.model.model, max_tokens)}
        if runner.speculator:
            self.taps[MTP] = Taps(runner.speculator.model.model, max_tokens)

    def chosen_kernels(self) -> dict[str, bool]:
        return dataclasses.asdict(self.model_runner.model.kernels)

    def set_up_run(self, folder: str | None, graphs: bool) -> None:
        self.folder = folder
        check_switches.use_graphs(self.model_runner, graphs)

    def replayed_steps(self) -> int:
        return self.replays

    def execute_model(self, *arguments: Any, **named: Any) -> Any:
        for taps in self.taps.values():
            taps.ran_eagerly = False
        return super().execute_model(*arguments, **named)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state
        output = super().sample_tokens(grammar_output)  # the MTP head runs in here
        self.replays += bool(state) and not self.taps[MAIN].ran_eagerly
        if self.folder and state:
            self.steps += 1
            for part in self.taps:
                self._write(part, state.input_batch, Path(self.folder) / f"{part}-{self.steps:06}.safetensors")
        return output

    @torch.inference_mode()
    def _write(self, part: str, batch: Any, path: Path) -> None:
        taps, drafter = self.taps[part], self.model_runner.speculator
        counts = torch.tensor(batch.num_scheduled_tokens.tolist())
        requests = torch.tensor([int(name.partition("-")[0]) for name in batch.req_ids]).repeat_interleave(counts)
        rows, positions = torch.arange(len(requests)), batch.positions
        if part == MTP:  # after a rejection it goes back a few positions, and leaves its last rows unused
            positions, last_used = drafter.input_buffers.positions, drafter.last_token_indices[: len(counts)].cpu()
            requests[rows > last_used.repeat_interleave(counts)] = -1
        found = taps.read(len(rows)) | {
            "request": requests,
            "position": positions[: len(rows)].cpu(),
            "place_in_step": rows - (counts.cumsum(0) - counts).repeat_interleave(counts),
            "in_graph": torch.full_like(rows, not taps.ran_eagerly),
        }
        if self.rank == 0:
            save_file(found, path)

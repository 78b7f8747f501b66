import pytest
import torch
import torch.nn.functional as F

from longcat_ascend.emulator import formats
from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator

PLAIN_OPS = {
    "numbers": lambda x: (x.long() % 3) * 2.5 - x // 2,
    "matmul": lambda x: F.linear(x, x) @ x,
    "views": lambda x: x.T[1:, ::2].flip(0).abs(),
    "two results": lambda x: torch.stack([t.float() for t in x.topk(2)]),
    "index": lambda x: x[x.argmax(0)],
    "scatter": lambda x: x.clone().index_put_((x.argmax(0)[:1],), x[:1] + 1),
    "factories": lambda x: torch.arange(x.shape[1], device=x.device) + torch.ones_like(x).cumsum(1),
    "whole": lambda x: F.pad(F.layer_norm(x, x.shape[1:]), (1, 2)).repeat(2, 1),
    "resized out": lambda x: torch.cat([x, x], out=x.new_empty(0)),
    "casts": lambda x: torch.where(x > 0, x.bfloat16(), 0).softmax(-1),
}


@pytest.mark.parametrize("name", PLAIN_OPS)
@pytest.mark.parametrize("seed", range(3))
def test_ops_give_the_cpus_answer_eagerly_and_in_a_replay(name, seed):
    op = PLAIN_OPS[name]
    first, second = torch.randint(-32, 32, (2, 3 + seed, 5), generator=torch.Generator().manual_seed(seed)) / 4
    x = first.npu()
    torch.testing.assert_close(op(x).cpu(), op(first))
    graph, result = capture(lambda: op(x))
    x.copy_(second)
    graph.replay()
    torch.testing.assert_close(result.cpu(), op(second))


@pytest.mark.parametrize(
    "op",
    [torch.matmul, F.linear, lambda x, w: x.addmm(x, w, beta=0.5, alpha=2), lambda x, w: x[None].bmm(w[None])],
)
def test_half_precision_products_are_computed_in_float32_and_rounded_once(op):
    x, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    on_device = x.npu(), weight.npu()
    with torch.profiler.profile(record_shapes=True) as profile:
        found = op(*on_device)
    assert torch.equal(found.cpu(), op(x.float(), weight.float()).bfloat16())
    innermost = [event for event in profile.events() if event.name.endswith("mm")][-1]
    assert innermost.input_dtypes[0] == "float"


def test_host_and_device_tensors_do_not_mix():
    x = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="'gamma' is on the host"):
        torch.ops.npu.npu_rms_norm(x, torch.ones(4))
    with pytest.raises(TypeError, match="npu"):
        x.numpy()


def test_a_device_past_the_last_is_refused():
    with pytest.raises(RuntimeError, match="--devices"):
        torch.npu.set_device(torch.npu.device_count())


def test_a_seed_repeats_random_numbers():
    def draw(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return torch.empty(8, device="npu").exponential_(generator=generator).tolist()

    assert draw(1) == draw(1) != draw(2)


def test_a_layout_tag_follows_the_memory_and_not_its_copies():
    weight = torch.ops.npu.npu_format_cast(torch.ones(32, 32, device="npu"), formats.FRACTAL_NZ)
    assert formats.get_format(weight[1:]) == torch.ops.npu.get_npu_format(weight) == formats.FRACTAL_NZ
    assert formats.get_format(weight + 1) == formats.ND

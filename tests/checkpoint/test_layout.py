import math

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import linear_modules, tensor_shapes, tensor_specs
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.weight_format import W8A8

CONFIG = LongcatConfig.from_dict(PUBLISHED)


def test_totals_equal_the_published_ones():
    shapes = tensor_shapes(CONFIG)
    assert len(shapes) == 11_220
    assert sum(map(math.prod, shapes.values())) == 69_127_158_912
    assert round(sum(spec.nbytes for spec in tensor_specs(CONFIG).values()) / 2**30, 1) == 128.8


def test_what_w8a8_quantises():
    int8 = list(filter(W8A8.is_int8, linear_modules(CONFIG)))
    modules = {"gate_proj", "up_proj", "down_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b"}
    assert {name.split(".")[-1] for name in int8} == modules
    assert len(int8) == 3 * (14 * 256 + 29) + 4 * 29 + 15  # experts and MLPs, attentions, indexers; MTP's included

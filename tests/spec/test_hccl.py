import pytest

from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.hccl import VARIABLE, default_expansion_mode


@pytest.mark.parametrize(
    ("layout", "given", "expected"),
    [
        ({}, None, None),
        ({"tensor_parallel_size": 8}, None, "AIV"),
        ({"data_parallel_size": 2}, "", "AIV"),
        ({"tensor_parallel_size": 8, "kv_role": "kv_consumer"}, None, "AIV"),
        ({"tensor_parallel_size": 8, "kv_role": "kv_producer"}, "", None),
        ({"tensor_parallel_size": 8}, "AI_CPU", "AI_CPU"),
        ({"tensor_parallel_size": 8, "kv_role": "kv_producer"}, "AIV", "AIV"),
    ],
)
def test_each_layout_gets_its_mode_unless_the_user_chose(layout, given, expected):
    environment = {} if given is None else {VARIABLE: given}
    default_expansion_mode(EngineSpec(**layout), environment)
    assert environment.get(VARIABLE) == expected

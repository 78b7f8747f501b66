import pytest

from longcat_ascend.accuracy.report import Report
from longcat_ascend.comparison import Precision
from longcat_ascend.model import REQUIRED_OPS
from tests.accuracy.bad_ops import misbehaving
from tests.accuracy.device import SMALL, engine_options

pytestmark = pytest.mark.emulator


@pytest.fixture
def report(tmp_path):
    from longcat_ascend.accuracy.ops import try_ops

    about = {"device": "card", "emulated": True, "precision": "bfloat16", "versions": {}}
    return lambda: Report(about, [], 128, try_ops(engine_options(tmp_path), SMALL, Precision()))


def test_every_op_that_computes_values_is_compared_and_passes(report):
    findings = report().findings
    untried = set(REQUIRED_OPS) - {finding.aspect for finding in findings}
    judged_as_sets = {"npu_lightning_indexer", "npu_quant_lightning_indexer"}
    assert untried == judged_as_sets | {"npu_format_cast", "npu_scatter_nd_update_"}  # the last runs as ..._sk
    assert all(finding.passed for finding in findings)


def test_a_wrong_op_is_named_with_the_setting_that_avoids_it(report):
    with misbehaving("prolog_scales_the_latent"), misbehaving("swiglu_halves_swapped"):
        found = report()
    causes = {finding.aspect: finding.cause for finding in found.findings if not finding.passed}
    assert found.first.aspect in {"npu_swiglu", "npu_mla_prolog_v3"}  # an op, before any trial that it spoils
    assert "1.1 times" in causes["npu_mla_prolog_v3"]
    assert "set LONGCAT_ASCEND_PROLOG=off" in causes["npu_mla_prolog_v3"]
    assert "set LONGCAT_ASCEND_FUSED_SWIGLU=off" in causes["npu_swiglu"]
    assert "npu_grouped_matmul" not in causes


def test_a_wrong_op_that_is_not_in_use_is_told_but_does_not_fail(report):
    with misbehaving("int8_attention_is_576_wide"):
        found = report()
    assert found.passed
    assert any("npu_kv_quant_sparse_flash_attention (not in use)" in line and "576" in line for line in found.verdict())

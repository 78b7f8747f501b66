"""torch_npu's ops that do not reach CANN's kernels under vllm-ascend.

torch_npu looks each aclnn function up in ASCEND_CUSTOM_OPP_PATH before CANN (op-plugin's op_api_common.cpp), and
vllm-ascend puts a library of its own there. Its builds take other arguments and layouts than torch_npu passes.
"""

import functools
import importlib.util
import re
import subprocess
from pathlib import Path

_LIBRARIES = "_cann_ops_custom/vendors/*/op_api/lib/libcust_opapi.so"
# Every other op is named after its aclnn function.
_ACLNN_NAMES = {"npu_rotary_mul": "aclnnRotaryPositionEmbedding", "npu_top_k_top_p": "aclnnApplyTopKTopP"}


def refuse_if_shadowed(name: str) -> None:
    namespace, _, op = name.partition("::")
    if namespace == "npu" and (export := _exports().get(_stem(_ACLNN_NAMES.get(op, op)))):
        raise RuntimeError(
            f"{name} is shadowed: vllm-ascend's libcust_opapi.so exports its own {export}, which torch_npu would call "
            "in place of CANN's. Call the op in torch.ops._C_ascend, as vllm-ascend does."
        )


@functools.cache
def _exports() -> dict[str, str]:
    """By stem."""
    package = importlib.util.find_spec("vllm_ascend")
    libraries = Path(package.origin).parent.glob(_LIBRARIES) if package and package.origin else ()
    listings = (subprocess.check_output(["nm", "-D", "--defined-only", library], text=True) for library in libraries)
    return {_stem(name): name for listing in listings for name in re.findall(r"(aclnn\w+)GetWorkspaceSize", listing)}


def _stem(name: str) -> str:
    """One op calls several versions of its function, and another for weights in the NZ layout."""
    return re.sub(r"^(npu|aclnn)|(v\d|weightnz)+$", "", name.replace("_", "").lower())

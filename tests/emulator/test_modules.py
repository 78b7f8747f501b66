import json

import pytest

from longcat_ascend.emulator.modules import after_import, override

pytestmark = pytest.mark.emulator


def test_a_hook_on_a_module_that_has_moved_is_an_error():
    with pytest.raises(ImportError, match="vllm.v1.moved_away"):
        after_import("vllm.v1.moved_away")


def test_replacing_a_name_that_has_gone_is_an_error():
    with pytest.raises(ImportError, match="json.renamed"):
        override(json, renamed=None)

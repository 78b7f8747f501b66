"""Everything that the plugin changes or borrows in upstream, against the installed release. An upgrade fails here."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import longcat_ascend
from tests.model.contexts import load_vllm_ascend

SOURCE = Path(longcat_ascend.__file__).parent
PATCHES = sorted(path for path in (SOURCE / "patches").glob("*.py") if path.stem != "__init__")
# Public despite their underscore: NamedTuple's, os._exit, and the namespace of vllm-ascend's ops.
PUBLIC = {"_asdict", "_fields", "_replace", "_make", "_exit", "_C_ascend"}


def has(owner, name):
    """Also an attribute that only instances have."""
    is_assigned = inspect.isclass(owner) and any(
        re.search(rf"\b{name}\b\s*[:=]", inspect.getsource(base))
        for base in owner.__mro__
        if base.__module__.startswith(("vllm", "transformers"))
    )
    return hasattr(owner, name) or is_assigned


@pytest.mark.parametrize("path", PATCHES, ids=lambda path: path.stem)
def test_a_patch_finds_its_targets_and_is_in_the_index(path):
    load_vllm_ascend()
    patch = importlib.import_module(f"longcat_ascend.patches.{path.stem}")
    assert patch.TARGETS
    for target in patch.TARGETS:
        module, _, names = target.partition(":")
        *owners, name = names.split(".")
        owner = importlib.import_module(module)
        for step in owners:
            owner = getattr(owner, step)
        assert has(owner, name), f"{target} is gone"
    assert all(label in patch.__doc__ for label in ("Target:", "Why:", "Goes when:"))
    assert f"| `{path.name}` |" in (SOURCE / "patches/README.md").read_text()


def test_private_upstream_names_stand_only_in_patches():
    """The emulator is left out: it stands in for the device, below upstream."""
    files = [path for path in SOURCE.rglob("*.py") if not {"patches", "emulator"} & set(path.relative_to(SOURCE).parts)]
    found = []
    for path in files:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {
            n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") not in ("self", "cls")
        }
        imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and not n.module.startswith("longcat_ascend")]
        names |= {name for n in imports for name in (*n.module.split("."), *(alias.name for alias in n.names))}
        own = {n.name for n in nodes if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
        own |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"}
        found += [f"{path.relative_to(SOURCE)}: {name}" for name in names - own - PUBLIC if re.match(r"_[^_]", name)]
    assert found == []

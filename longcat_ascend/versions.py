"""The upstream versions that this release was written for."""

import importlib.metadata

from packaging.version import Version

from longcat_ascend.errors import UserError

# The plugin leans on internals of these two, and its tests run on exactly these releases.
ENGINE = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}
# What that vllm-ascend release asks for.
TORCH = {"torch": "2.13.0", "torch-npu": "2.13.0"}
CANN = "9.3.0"


def installed(package: str) -> str | None:
    """The release of a package without its build tag (the image has vllm 0.35.0+empty), or None if it is absent."""
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def refuse_older() -> None:
    """Earlier releases lack the cache hooks, the drafter and the config classes that the plugin uses."""
    for package, least in (ENGINE | {"transformers": "5"}).items():
        if (found := installed(package)) and Version(found).release < Version(least).release:
            raise UserError(
                f"longcat-ascend needs {package} {least} or later, and this is {found}. "
                f"Use the vllm-ascend {ENGINE['vllm-ascend']} image."
            )


def untested() -> list[str]:
    """One phrase for each installed engine package whose release is not the tested one."""
    return [
        f"{package} {found} (tested: {tested})"
        for package, tested in ENGINE.items()
        if (found := installed(package)) not in (None, tested)
    ]

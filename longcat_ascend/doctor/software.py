"""The Python packages, and whether vLLM will load the plugin."""

import importlib.metadata
import os
from collections.abc import Iterator

from longcat_ascend import versions
from longcat_ascend.doctor.finding import Finding


def check_packages() -> Iterator[Finding]:
    cure = f"Use the official vllm-ascend image, v{versions.ENGINE['vllm-ascend']}, and keep its packages as they are."
    for package, supported in (versions.ENGINE | versions.TORCH).items():
        found = versions.installed(package)
        if found is None:
            # Whether torch_npu loads is the probe's to say; this is only its package record.
            yield Finding(package, "failed" if package in versions.ENGINE else "unknown", "not installed by pip", cure)
        elif found == supported or (package in versions.TORCH and found.startswith(f"{supported}.")):
            yield Finding(package, "ok", found)
        else:
            yield Finding(package, "warning", f"{found}, but only {supported} is supported", cure)


def check_plugin() -> Finding:
    needed = {
        entry.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for entry in importlib.metadata.entry_points(group=group)
        if entry.module.partition(".")[0] in ("longcat_ascend", "vllm_ascend")
    }
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and (left_out := needed - set(allowed.split(","))):
        detail = f"VLLM_PLUGINS leaves out {', '.join(sorted(left_out))}"
        return Finding("plugin", "failed", detail, "Unset VLLM_PLUGINS, or add these names to it.")
    return Finding("plugin", "ok", f"longcat-ascend {versions.installed('longcat-ascend')}")

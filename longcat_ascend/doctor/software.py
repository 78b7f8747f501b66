"""The Python packages, our variables, and whether vLLM will load the plugin."""

import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import fields

from longcat_ascend import versions
from longcat_ascend.doctor.diagnosis import Diagnosis
from longcat_ascend.errors import UserError
from longcat_ascend.spec.kernel_options import KernelOptions, choice, table_choices, variable


def check_packages() -> Iterator[Diagnosis]:
    fix = f"Use the official vllm-ascend image, v{versions.ENGINE['vllm-ascend']}, and keep its packages as they are."
    for package, supported in (versions.ENGINE | versions.TORCH).items():
        found = versions.installed(package)
        if found is None:
            # Whether torch_npu loads is the probe's to say; this is only its package record.
            yield Diagnosis(package, "failed" if package in versions.ENGINE else "unknown", "not installed by pip", fix)
        elif found == supported or (package in versions.TORCH and found.startswith(f"{supported}.")):
            yield Diagnosis(package, "ok", found)
        else:
            yield Diagnosis(package, "warning", f"{found}, but only {supported} is supported", fix)
    try:
        versions.refuse_older()
    except UserError as error:
        yield Diagnosis("packages", "failed", str(error), fix)


def check_settings() -> Diagnosis:
    """Reads our variables as the engine does."""
    try:
        wishes = {field.name: choice(field.name) for field in fields(KernelOptions)}
        wishes["ngram_tables"], wishes["mapped_gather"] = table_choices()
    except UserError as error:
        return Diagnosis("settings", "failed", str(error), "Correct the variable, or unset it.")
    chosen = [f"{variable(name)}={wish}" for name, wish in wishes.items() if wish != "auto"]
    return Diagnosis("settings", "ok", " ".join(chosen) or "no kernel option is forced")


def check_plugin() -> Diagnosis:
    needed = {
        entry.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for entry in importlib.metadata.entry_points(group=group)
        if entry.module.partition(".")[0] in ("longcat_ascend", "vllm_ascend")
    }
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and (left_out := needed - set(allowed.split(","))):
        detail = f"VLLM_PLUGINS leaves out {', '.join(sorted(left_out))}"
        return Diagnosis("plugin", "failed", detail, "Unset VLLM_PLUGINS, or add these names to it.")
    return Diagnosis("plugin", "ok", f"longcat-ascend {versions.installed('longcat-ascend')}")

"""The report's stages. One that fails is recorded, and the others still run."""

import argparse
import contextlib
import dataclasses
import json
import platform
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longcat_ascend import doctor, versions
from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole
from longcat_ascend.host.secrets import without_secrets
from longcat_ascend.report.steps import TimedStep
from longcat_ascend.report.summary import summary
from longcat_ascend.spec.engine import EngineSpec


@dataclass(frozen=True)
class ReportRequest:
    checkpoint: str | None  # None for a generated one
    engine: EngineSpec
    flags: argparse.Namespace  # that `engine` came from
    load: TimedStep
    settings: list[str] | None  # to try; None for all
    archive: Path


class MachineReport:
    """torch is imported only inside stages, after `doctor`: a broken driver can end whoever imports it."""

    def __init__(self, request: ReportRequest) -> None:
        self.request, self.lines, self.passed = request, list[str](), True
        self.content: dict[str, Any] = {
            "longcat-ascend": versions.installed("longcat-ascend"),
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "checkpoint": request.checkpoint,
            "timing": {},
            "failures": {},
        }

    def make(self) -> None:
        with tempfile.TemporaryDirectory(prefix="longcat-report-") as scratch:
            self._scratch = Path(scratch)
            try:
                self._run_stages()
            except KeyboardInterrupt:
                self.passed, self.content["failures"]["last"] = False, "it was interrupted."
            self._write_archive()

    def as_text(self) -> str:
        return without_secrets(summary(self.content, self.lines))

    def as_json(self) -> str:
        return json.dumps(_scrubbed(self.content | {"passed": self.passed, "archive": str(self.request.archive)}))

    def _run_stages(self) -> None:
        with self._stage("doctor"):
            self._doctor()
        if not self.passed:
            self.lines.append("`check` and the timing did not run. Fix what failed, and run this again.")
            return
        with self._stage("check"):
            self._check()
        with self._stage("timing"):
            self._time()

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        _tell(f"running {name}")
        try:
            yield
        except Exception as error:  # whatever it is, it is what the bug report is about
            details = "" if isinstance(error, UserError) else f"\n{traceback.format_exc()}"
            self.passed, self.content["failures"][name] = False, f"{str(error) or repr(error)}{details}"

    def _doctor(self) -> None:
        diagnoses = doctor.examine(self.request.checkpoint, self.request.flags.tensor_parallel_size, self.request.flags)
        self.content["doctor"] = list(map(dataclasses.asdict, diagnoses))
        self.lines += [*map(str, diagnoses), ""]
        self.passed = all(diagnosis.status != "failed" for diagnosis in diagnoses)

    def _check(self) -> None:
        from longcat_ascend.accuracy.run import CheckRequest, check
        from longcat_ascend.host.cores import use_all_cores

        use_all_cores()
        request, log = self.request, self._scratch / "check.log"
        found = check(CheckRequest(request.checkpoint, request.engine, request.flags.tensor_parallel_size, log=log))
        self.content["check"] = json.loads(found.as_json())
        self.lines += found.verdict()
        self.passed &= found.passed

    def _time(self) -> None:
        from longcat_ascend.checkpoint.reader import Checkpoint
        from longcat_ascend.checkpoint.synthetic import write_random
        from longcat_ascend.report.timing import EngineTimer

        request, results = self.request, self.content["timing"]
        ranks = request.flags.tensor_parallel_size
        heads = 32 if (ranks or request.engine.decode_context_parallel_size) > 8 else 8
        folder = request.checkpoint or write_random(self._scratch / "generated", num_attention_heads=heads)
        timing = EngineTimer(Checkpoint.open(folder), request.engine, ranks, request.load, self._scratch / "timing.log")
        timing.as_given(results)
        wanted = request.settings
        settings = [each for name, each in timing.other_settings().items() if wanted is None or name in wanted]
        for number, variables in enumerate(settings, 1):
            _tell(f"timing setting {number} of {len(settings)}, {next(iter(variables))}; Ctrl-C keeps what is done")
            results.setdefault("settings", []).append(timing.with_setting(variables))

    def _write_archive(self) -> None:
        logs = {log.name: without_secrets(log.read_text(errors="replace")) for log in self._scratch.glob("*.log")}
        with write_whole(self.request.archive) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in {"summary.md": self.as_text(), "report.json": self.as_json(), **logs}.items():
                archive.writestr(name, text)


def _scrubbed(value: Any) -> Any:
    """Before it is JSON, whose escapes would hide a secret from the search."""
    if isinstance(value, dict):
        return {key: _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return without_secrets(value) if isinstance(value, str) else value


def _tell(progress: str) -> None:
    print(f"report: {progress}", file=sys.stderr, flush=True)

"""A whole check: ask the device, then make one pass over the reference's weights."""

import itertools
import platform
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from longcat_ascend import versions
from longcat_ascend.accuracy import blocks, end_to_end, engine, expected, plausibility, prompts
from longcat_ascend.accuracy.end_to_end import GRAPHS, HOST_CACHE, MTP, NEW_TOKENS, Runs
from longcat_ascend.accuracy.engine_options import engine_options
from longcat_ascend.accuracy.findings import BLOCKS, END_TO_END, LEVELS, OPS
from longcat_ascend.accuracy.report import Report
from longcat_ascend.accuracy.server import ServerClient
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, read_json, read_tokenizer
from longcat_ascend.checkpoint.layout import tensor_shapes
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.comparison import Judge, Precision
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import PAGE

_TOY_KEY = "longcat_ascend_toy"


@dataclass(frozen=True)
class CheckRequest:
    checkpoint: str | None  # None for a generated one
    engine: EngineSpec
    ranks: int | None = None  # None for as many devices as the model can use
    levels: tuple[str, ...] = LEVELS
    reference: str | None = None  # another checkpoint, or a saved reference
    prompts: Path | None = None
    url: str | None = None
    log: Path | None = None


def check(request: CheckRequest) -> Report:
    with tempfile.TemporaryDirectory(prefix="longcat-check-") as scratch, _progress() as progress:
        job = _Check(request, Path(scratch), progress)
        runs = job.ask_server(request.url) if request.url else job.ask_engine()
        if runs:
            job.compare(runs)
        return job.report


def save_reference(request: CheckRequest, path: Path) -> None:
    """Needs no NPU."""
    expected.refuse_as_destination(path)
    with tempfile.TemporaryDirectory(prefix="longcat-check-") as scratch, _progress() as progress:
        job = _Check(request, Path(scratch), progress)
        reference = expected.ReferencePass(job.judge, job.prompts)
        progress.reset(job.config.num_layers + 1)
        for _ in reference.layers():
            progress.update()
        expected.write(path, reference.result, job.subject())


def _progress() -> tqdm:
    return tqdm(desc="check", leave=False, bar_format="{desc}: {bar} {n}/{total} [{elapsed}]", total=1)


class _Check:
    def __init__(self, request: CheckRequest, scratch: Path, progress: tqdm) -> None:
        """Reads every input, so that a bad one is refused before the slow work."""
        self.request, self.scratch, self.progress = request, scratch, progress
        self.checkpoint = Checkpoint.open(request.checkpoint or _generate(scratch / "generated", request))
        self.config = config = self.checkpoint.config
        self.engine = replace(request.engine, weight_format=self.checkpoint.weight_format)
        self.precision = Precision.of(self.engine)
        self.tokenizer = read_tokenizer(self.checkpoint.folder)
        self.prompts = prompts.built_in(config, self.tokenizer)
        if request.prompts:
            self.prompts += prompts.read_file(request.prompts, config, self.tokenizer)
        self.longest = max(len(prompt.tokens) for prompt in self.prompts) + NEW_TOKENS + 1
        self.saved, trusted = None, self.checkpoint
        if request.reference and Path(request.reference).is_file():
            self.saved = expected.read(Path(request.reference), self.subject())
        elif request.reference:
            trusted = Checkpoint.open(request.reference)
            if tensor_shapes(trusted.config) != tensor_shapes(config):
                raise UserError(f"{request.reference} has other sizes than the checkpoint. Give the same model's.")
        self.judge = Judge(trusted, self.precision)
        packages = {name: versions.installed(name) for name in ("longcat-ascend", "torch")}
        about = {
            "checkpoint": request.checkpoint or "generated",
            "reference": request.reference or "the checkpoint itself",
            "precision": str(self.precision),
            "versions": packages | {"python": platform.python_version()},
        }
        self.report = Report(about, self.prompts, config.index_topk)

    def subject(self) -> dict[str, str]:
        return expected.subject(self.checkpoint, self.prompts, self.precision)

    def stage(self, name: str) -> None:
        self.progress.n += 1
        self.progress.set_description_str(name)

    def ask_server(self, url: str) -> Runs:
        self.progress.reset(self.config.num_layers + 3)
        self.stage("asking the server")
        server = ServerClient(url, self.longest)
        self.report.add_about(server.describe())
        runs = end_to_end.main_run(server, self.prompts)
        end_to_end.run_again(server, runs)
        return runs

    def ask_engine(self) -> Runs | None:
        levels = self.request.levels
        self.progress.reset(3 if levels == (OPS,) else self.config.num_layers + 4 + len(levels))
        self.stage("opening the device")
        with engine.opened(self.request.log or self.scratch / "engine.log", self.engine.environment()) as device:
            self.report.add_about(device.call("describe", self.config, self.engine, self.request.ranks))
            self.engine = replace(self.engine, tensor_parallel_size=self.report.about["devices"])
            options = engine_options(self.engine, self.checkpoint.folder, self.config, self.longest)
            if OPS in levels:
                self.stage("ops")
                sizes = self.config if self.request.checkpoint else LongcatConfig.from_dict(PUBLISHED)
                self.report.findings += device.call("try_ops", options, sizes, self.precision)
                if levels == (OPS,):
                    return None
            self.stage("starting the engine")
            try:
                self.report.add_about({"paths": device.call("start", options)})
            except UserError as error:
                if self.report.passed:
                    raise
                self.report.notes.append(f"No other level ran. {str(error).splitlines()[0]}")
                return None
            self.stage("running the prompts")
            runs = end_to_end.main_run(device, self.prompts, record_in=self.scratch if BLOCKS in levels else None)
            if END_TO_END in levels:
                self.stage("running them in other ways")
                end_to_end.run_again(device, runs, self.variants())
            return runs

    def variants(self) -> list[str]:
        engine, kernels = self.engine, self.report.about["paths"]
        has_graphs = not engine.enforce_eager and (engine.ranks == 1 or kernels["graph_collectives"])
        wanted = {GRAPHS: has_graphs, MTP: engine.draft_tokens, HOST_CACHE: engine.kv_offloading_size}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def compare(self, runs: Runs) -> None:
        levels, report = (END_TO_END,) if self.request.url else self.request.levels, self.report
        reference = expected.ReferencePass(self.judge, self.prompts)
        logprobs = reference.layers() if END_TO_END in levels and not self.saved else ()
        layers = (
            blocks.compare(self.judge, self.scratch, runs.main, self.engine.draft_tokens) if BLOCKS in levels else ()
        )
        self.stage("the reference, on the CPU")
        for findings, _ in itertools.zip_longest(layers, logprobs):
            report.findings += findings or []
            self.progress.update()
        if END_TO_END in levels:
            config, least_noise = self.config, self.precision.least_noise
            report.findings += end_to_end.compare(runs, self.saved or reference.result, config.index_topk, least_noise)
            report.tokens_per_step = runs.tokens_per_step
            self.judge_text(runs)

    def judge_text(self, runs: Runs) -> None:
        if read_json(self.checkpoint.folder / CONFIG_FILE).get(_TOY_KEY):
            self.report.notes.append("This is the toy, whose weights are random, so its text was not judged.")
        elif self.tokenizer:
            self.report.plausibility = plausibility.assess(self.tokenizer, self.prompts, runs, self.judge.exact.weights)
        elif self.request.checkpoint:
            self.report.notes.append("The checkpoint has no tokenizer.json, so its text was not judged.")


def _generate(folder: Path, request: CheckRequest) -> Path:
    """Each rank gets a head, and the long prompt fills a page on each rank that shares the KV cache."""
    block = PAGE * request.engine.decode_context_parallel_size
    heads = 8 if (request.ranks or request.engine.decode_context_parallel_size) <= 8 else 32
    return write_random(folder, num_attention_heads=heads, index_topk=min(block, PUBLISHED["index_topk"]))

"""Finding a checkpoint's files, on disk or on the hub, and reading its JSON."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
DESCRIPTION_FILE = "quant_model_description.json"  # vllm-ascend takes a folder that has it for quantised
REPORT_FILE = "quantize_report.json"
UNFINISHED_FILE = "QUANTIZE_UNFINISHED"
RESTORE = "Download or copy it again."
OTHER_SCHEME_FIX = (
    "Use a checkpoint in dynamic W8A8 (int8), or the bfloat16 one, from which `longcat-ascend quantize` makes one."
)
LARGEST_JSON = 100 << 20  # safetensors' own limit for a header


def locate(source: str | Path, revision: str | None = None, patterns: list[str] | None = None) -> Path:
    """A local path as it is; for a hub name, the cached folder with the files that match `patterns`."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    is_hub_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_hub_name or path.parent.exists() or path.suffix == ".json":
        raise UserError(f"{source} does not exist. Give a checkpoint's folder, or a hub name such as OWNER/MODEL.")

    import huggingface_hub  # slow to import, and most runs never need it

    try:
        return Path(huggingface_hub.snapshot_download(str(source), revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise UserError(
            f"{source} is not a local path, and fetching it from the hub failed. "
            f"Check the name, or download it and give the folder. The hub client said: {error}"
        ) from error


def refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED_FILE).exists():
        raise UserError(f"{folder} is unfinished. Run the same `longcat-ascend quantize` again to finish it.")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Check that the folder is a checkpoint, or download the file again.")
    if path.stat().st_size > LARGEST_JSON:
        raise UserError(f"{path} is over {LARGEST_JSON >> 20} MiB, too large for a checkpoint's JSON. Check the path.")
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())  # given bytes, json copes with a BOM and with UTF-16
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. {RESTORE}")
    return content


def read_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} cannot be read ({error}). Download it again.") from error
    tokenizer.no_truncation()  # the file keeps whatever its last user had set
    tokenizer.no_padding()
    return tokenizer


def write_json(path: Path, content: dict[str, Any]) -> None:
    with write_whole(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")

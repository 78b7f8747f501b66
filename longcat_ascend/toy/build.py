"""Writes the toy checkpoint, once per user."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load, save_file

from longcat_ascend.checkpoint import presets, synthetic
from longcat_ascend.checkpoint.files import write_json
from longcat_ascend.reference import load as load_reference
from longcat_ascend.toy.conversations import REPERTOIRE
from longcat_ascend.toy.fit import fit_head
from longcat_ascend.toy.tokenizer import EOS, render_prompt, write_tokenizer

_SEED = 0
_ROUTER_SHARPNESS = 3


def toy_checkpoint() -> Path:
    """The toy's folder in the user's cache. It appears whole or not at all, however many processes ask at once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longcat-ascend"
    folder = cache / f"toy-{_recipe_digest()}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "toy.lock"):
            if not folder.exists():
                partial = cache / "toy.partial"
                shutil.rmtree(partial, ignore_errors=True)
                write_toy(partial)
                partial.rename(folder)
    return folder


def write_toy(folder: Path) -> None:
    synthetic.write_random(folder, "small", _SEED, longcat_ascend_toy=True)  # `check` expects no real text of it
    for shard in folder.glob("*.safetensors"):
        _sharpen_routers(shard)
    model = load_reference(folder)
    tokenizer = write_tokenizer(folder, model.config.vocab_size)
    write_json(folder / "generation_config.json", {"eos_token_id": model.config.eos_token_id})
    examples = [(tokenizer.encode(render_prompt(c)).ids, tokenizer.encode(c.answer + EOS).ids) for c in REPERTOIRE]
    head = fit_head(model, examples)

    shard = model.weights.checkpoint.stored["lm_head.weight"].shard
    save_file(load(shard.read_bytes()) | {"lm_head.weight": head.bfloat16()}, shard, metadata={"format": "pt"})


def _sharpen_routers(shard: Path) -> None:
    """Rounding can swap a token's last expert for the next best. With a sharp, unbiased router both weigh little."""
    tensors = load(shard.read_bytes())
    for name, tensor in tensors.items():
        if ".router." in name:
            tensor *= _ROUTER_SHARPNESS if "classifier" in name else 0
    save_file(tensors, shard, metadata={"format": "pt"})


def _recipe_digest() -> str:
    """Changes with the code that makes the toy, so an upgrade never meets a stale one."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), *here.glob("*.jinja"), Path(presets.__file__), Path(synthetic.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]

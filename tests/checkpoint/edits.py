"""Ways to change a checkpoint on disk."""

import json

from safetensors.torch import load, save_file

from longcat_ascend.checkpoint.files import INDEX_FILE


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def put_tensor(folder, name, tensor, update_index=True):
    """Replaces or adds a tensor; None removes it."""
    index = json.loads((folder / INDEX_FILE).read_text())
    weight_map = index["weight_map"]
    shard = folder / weight_map.setdefault(name, min(weight_map.values()))
    tensors = load(shard.read_bytes()) | {name: tensor}
    if tensor is None:
        del tensors[name], weight_map[name]
    save_file(tensors, shard)
    if update_index:
        (folder / INDEX_FILE).write_text(json.dumps(index))

"""Writing a model's weights as safetensors in shards, without holding a shard in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from actors import safetensors_header
from actors.progress import report_progress

SHARD_BYTES = 5 * 10**9


def write_weights(
    folder: Path, outline: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """`outline` has the shapes and dtypes of the `tensors`, which may come in any order."""
    shards = split_state_dict_into_shards_factory(
        dict(outline),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    starts: dict[str, int] = {}
    for file, names in shards.filename_to_tensors.items():
        starts |= _write_header(folder / file, {name: outline[name] for name in names})
    for name, tensor in tensors:
        assert (tensor.shape, tensor.dtype) == (outline[name].shape, outline[name].dtype), name
        with (folder / shards.tensor_to_filename[name]).open("r+b") as stream:
            stream.seek(starts.pop(name))
            stream.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        report_progress()
    assert not starts, f"no numbers came for {list(starts)}"
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_header(path: Path, outline: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns where each tensor belongs in the file. The widest come first, so all are aligned."""
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in sorted(outline.items(), key=lambda named: -named[1].itemsize):
        start, end = end, end + tensor.nbytes
        dtype = _dtype_name(tensor.dtype)
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    size = path.write_bytes(safetensors_header.encode(header, {"format": "pt"}))
    return {name: size + entry["data_offsets"][0] for name, entry in header.items()}


def _dtype_name(dtype: torch.dtype) -> str:
    """Such as BF16 or I64."""
    name = str(dtype).removeprefix("torch.").upper()
    return name.replace("FLOAT", "F").replace("UINT", "U").replace("INT", "I")

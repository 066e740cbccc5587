"""Programs from `torch.export.save`. Torch's own loader unpickles and evaluates parts of them, so it isn't used."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model.foreign import Foreign
from ottad.model.formats import descriptions
from ottad.model.formats.pt2_steps import DTYPES, Steps

_MOST_BYTES = 8e9  # unpacked


def load(file: Path, config: ModelConfig) -> Foreign:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise UsageError(f"{file} is over the limit of {_MOST_BYTES / 1e9:.0f} GB")
            root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
            program = json.loads((root / "models/model.json").read_bytes())["graph_module"]
            stored = _tensors(root, "weights", file) | _tensors(root, "constants", file)
        tensors, images = _inputs(program, stored)
        sizes = program["graph"]["tensor_values"][images[0]]["sizes"] if len(images) == 1 else []
        if len(sizes) != 4:
            raise UsageError(f"{file} doesn't classify pictures: it should have one input, a batch of images")
        steps = Steps(program, tensors, images[0], fixed_batch=sizes[0].get("as_int"))
    except (zipfile.BadZipFile, OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"{file} is cut, or is not a program that `torch.export.save` wrote with torch 2.9 or later: {error}"
        ) from None
    about = descriptions.beside(file)
    about["input_size"] = [size.get("as_int") or size["as_expr"]["hint"]["as_int"] for size in sizes[1:]]
    descriptions.note_assumption(about, config)
    steps.widen_if_possible(torch.rand(3, *about["input_size"], generator=torch.Generator()))
    return Foreign(steps, about, config)


def _tensors(root: zipfile.Path, kind: str, file: Path) -> dict[str, Tensor]:
    folder, tensors = root / "data" / kind, {}
    for name, entry in json.loads((folder / f"model_{kind}_config.json").read_bytes())["config"].items():
        if entry["use_pickle"] or not (about := entry["tensor_meta"]):
            raise UsageError(f"{file} keeps `{name}` as pickled code, which is never run")
        sizes, strides = ([each["as_int"] for each in about[key]] for key in ("sizes", "strides"))
        data, dtype = bytearray((folder / entry["path_name"]).read_bytes()), DTYPES[about["dtype"]]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.zeros(0, dtype=dtype)
        tensors[name] = flat.as_strided(sizes, strides, about["storage_offset"]["as_int"]).clone()
    return tensors


def _inputs(program: Any, stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The stored tensors by their names in the graph, and the names of what the caller gives."""
    tensors, given = {}, []
    for spec in program["signature"]["input_specs"]:
        ((kind, about),) = spec.items()
        if kind == "user_input":
            given.append(about["arg"]["as_tensor"]["name"])
        elif kind != "constant_input":
            tensors[about["arg"]["name"]] = stored[about[f"{kind}_name"]]
    return tensors, given

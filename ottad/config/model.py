"""The keys that say which model to load, and how to read and run it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, field_validator

from ottad.config.fields import Count, File, Number, Positive, Section, beside_config, key

GRAPH_SUFFIXES = (".onnx", ".pt2")
_FOLDER = "local-dir:"


class ModelConfig(Section):
    name: str = key(
        "vit_small_patch16_224.augreg_in21k_ft_in1k",
        "A folder, an `.onnx` or `.pt2` file, a timm name, `hf-hub:OWNER/NAME` or `torchvision:NAME`.",
    )
    checkpoint: File | None = key(None, "Your weights for the architecture in `name`.")
    labels: File | None = key(None, "Class names in the head's order: text, CSV, JSON or YAML. Or `imagenet`.")
    input_size: Count | None = key(None, "The side in pixels, if you trained at another than the usual one.", le=2048)
    mean: list[Annotated[float, Number]] | None = key(
        None, "For each channel, of pixels from 0 to 1. Default: the model's own.", min_length=1, max_length=3
    )
    std: list[Positive] | None = key(None, "The same, for the deviation.", min_length=1, max_length=3)
    resize: Literal["crop", "squash", "pad"] | None = key(
        None, "`crop`, `squash` or `pad`. Default: the model's own, but no `roi` is cropped."
    )
    scores: Literal["softmax", "sigmoid"] = key(
        "softmax", "`sigmoid` for a head that was trained on several labels a picture."
    )
    device: str = key("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "float32", "mixed"] = key(
        "auto", "`auto` is mixed on CUDA. A CPU with bfloat16 uses it for gradients, and where a check allows."
    )
    backend: Literal["auto", "eager"] = key(
        "auto", "`auto` compiles for OpenVINO on a CPU, and records CUDA graphs on a GPU."
    )
    threads: Count | None = key(
        None, "Compute threads. Default: the physical cores at hand, or 1 beside a GPU.", le=1024
    )

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all(cls, values: Any) -> Any:
        return values if isinstance(values, list | tuple) else [values]

    @field_validator("mean")
    @classmethod
    def _of_fractions(cls, mean: list[float]) -> list[float]:
        if max(map(abs, mean)) > 1:
            raise ValueError("is for pixels from 0 to 1; divide it and `std` by 255")
        return mean

    @field_validator("name")
    @classmethod
    def _local(cls, name: str, info: ValidationInfo) -> str:
        """A path becomes absolute, and a folder's gets `local-dir:`, as timm names it."""
        if name.startswith(_FOLDER):
            return f"{_FOLDER}{beside_config(Path(name.removeprefix(_FOLDER)), info)}"
        if re.match(r"[\w-]+:", name):
            return name
        path = beside_config(Path(name), info).absolute()
        if path.is_dir() and ("/" in name or (path / "config.json").exists()):
            return f"{_FOLDER}{path}"
        return str(path) if "/" in name or path.is_file() or path.suffix.lower() in GRAPH_SUFFIXES else name

    @property
    def place(self) -> Path | None:
        """Its folder or file, if it is named by one."""
        return Path(self.name.removeprefix(_FOLDER)) if self.name.startswith((_FOLDER, "/")) else None

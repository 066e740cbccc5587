"""Adapted state on disk: safetensors, with the tree's shape as JSON in its header."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ottad import methods
from ottad.adapt.state import Tree
from ottad.backends.backbone import Backbone
from ottad.config.schema import AdaptConfig
from ottad.files import write_atomically

FORMAT = "ottad-state"
VERSION = "1"
_LEAF = "$tensor"


class UnusableStateError(Exception):
    """The message is the cause."""


def owner(model: Backbone, adapt: AdaptConfig) -> dict[str, str]:
    """What a state is only good for."""
    settings = adapt.model_dump(mode="json", include={"lr", "optimizer", "trainable", "options"}, exclude_defaults=True)
    if adapt.calibration and methods.find(adapt.method).calibrated:
        settings["calibration"] = hashlib.sha256(adapt.calibration.read_bytes()).hexdigest()[:16]
    return {"model": model.fingerprint, "method": adapt.method, "settings": json.dumps(settings, sort_keys=True)}


class Store:
    """`camera` tells cameras apart whose names don't. A state that doesn't say which it is from is taken on trust."""

    def __init__(self, folder: Path, owner: dict[str, str], camera: str | None = None) -> None:
        self._folder, self._owner, self._camera = folder, owner, camera

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def save(self, name: str, state: Tree) -> None:
        write_atomically(self.path(name), self.to_bytes(state))

    def to_bytes(self, state: Tree) -> bytes:
        leaves: dict[str, Tensor] = {}

        def take_out(tensor: Tensor) -> dict[str, str]:
            leaves[key := str(len(leaves))] = tensor.cpu().contiguous()
            return {_LEAF: key}

        tree = json.dumps(state, default=take_out)
        header = {"format": FORMAT, "version": VERSION, "tree": tree, "sha256": _digest(tree, leaves), **self._owner}
        if self._camera:
            header["camera"] = self._camera
        return save(leaves, header)

    def load(self, name: str) -> Tree | None:
        """None if nothing was saved."""
        if not self.path(name).exists():
            return None
        try:
            with safe_open(self.path(name), "pt") as file:
                header = file.metadata() or {}
                if (header.get("format"), header.get("version")) != (FORMAT, VERSION):
                    raise UnusableStateError(f"it is not version {VERSION} of ottad's state format")
                if other := [key for key, value in self._owner.items() if header.get(key) != value]:
                    raise UnusableStateError(f"it was saved with a different {other[0].replace('settings', 'config')}")
                if self._camera and header.get("camera", self._camera) != self._camera:
                    raise UnusableStateError("it was saved for another camera; give each source a `name`")
                leaves = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UnusableStateError(f"it is damaged: {error}") from None
        if header.get("sha256") != _digest(header.get("tree", ""), leaves):
            raise UnusableStateError("it is damaged: its checksum is wrong")

        def put_back(node: dict[str, Any]) -> Any:
            return leaves[node[_LEAF]] if _LEAF in node else node

        return json.loads(header["tree"], object_hook=put_back)

    def set_aside(self, name: str) -> Path:
        return self.path(name).rename(self._folder / f"{name}.safetensors.set-aside-{time.time_ns()}")


def _digest(tree: str, leaves: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for key, tensor in sorted(leaves.items()):
        digest.update(f"{key}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

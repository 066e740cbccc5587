"""What a model sees in good conditions, and the file that keeps it."""

import logging
from dataclasses import dataclass, field, fields
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ottad.adapt.features import Spread
from ottad.auto.bank import Bank
from ottad.auto.look import Normal
from ottad.backends.backbone import Backbone
from ottad.errors import UsageError
from ottad.model.network import Weights

FORMAT = "ottad-calibration"
VERSION = "2"
_READABLE = ("1", VERSION)  # version 1 has the statistics alone
LEAST_SCENES = 48
FLOOR_QUANTILE = 0.05
_BROAD_VARIETY = 0.78
_WARMED = "warmed/"
log = logging.getLogger(__name__)


class MismatchError(UsageError):
    """A calibration of other weights."""


@dataclass(frozen=True)
class Calibration:
    scenes: Tensor  # how many different ones it has seen
    variety: Tensor  # the share of distinct classes among its surest answers
    confidence: Tensor
    symptoms: Tensor
    tap_mean: Tensor  # of the stage features, under the name that the file gives them
    tap_std: Tensor
    logit_mean: Tensor
    logit_floor: Tensor
    normal: Normal | None = None
    bank: Bank | None = None
    rehearsed: Weights | None = None  # only weights that passed their exam
    spread: Spread | None = None  # of the features, by the model's own answers
    warmed: dict[str, Weights] = field(default_factory=dict)  # what methods add to the network, by their names

    @property
    def broad(self) -> bool:
        """Whether its feature statistics describe good conditions, and not just a scene or a few classes."""
        return bool(self.scenes >= LEAST_SCENES and self.variety >= _BROAD_VARIETY)

    def to_bytes(self, model: Backbone) -> bytes:
        about = {"format": FORMAT, "version": VERSION, "model": model.name, "fingerprint": model.fingerprint}
        bank = {each.name: getattr(self.bank, each.name) for each in fields(Bank)} if self.bank else {}
        groups = {
            "normal": self.normal._asdict() if self.normal else {},
            "bank": bank and bank | {"pixels": torch.stack(bank["pixels"])},
            "rehearsed": self.rehearsed or {},
            "spread": self.spread._asdict() if self.spread else {},
            **{_WARMED + method: weights for method, weights in self.warmed.items()},
        }
        flat = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        flat |= {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        return save({name: value.cpu().contiguous().clone() for name, value in flat.items()}, about)


_loaded: WeakKeyDictionary[Backbone, dict[Path, Calibration]] = WeakKeyDictionary()


def calibration_for(path: Path | None, model: Backbone) -> Calibration | None:
    """The one at `path`, or else the one in the model's folder."""
    if path:
        return load_calibration(path, model)
    if not model.own_calibration:
        return None
    try:
        return load_calibration(model.own_calibration, model)
    except MismatchError:
        log.warning("%s isn't used: the config reads the model otherwise than it was trained", model.own_calibration)
        model.own_calibration = None
        return None


def load_calibration(path: Path, model: Backbone) -> Calibration:
    """Read once for each model, so that sources share it and a rollback doesn't depend on the disk."""
    known = _loaded.setdefault(model, {})
    if path not in known:
        known[path] = _read(path, model)
    return known[path]


def _read(path: Path, model: Backbone) -> Calibration:
    where = f"`adapt.calibration`: {path}"
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise UsageError(f"{where} was not made by `ottad calibrate`")
            if about.get("version") not in _READABLE:
                readable = " and ".join(_READABLE)
                raise UsageError(f"{where} has format version {about.get('version')}; this ottad reads {readable}")
            calibration = _assemble({name: file.get_tensor(name).clone() for name in file.keys()}, model)  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, KeyError) as error:
        raise UsageError(f"{where} can't be read: {error}") from None
    if about.get("fingerprint") != model.fingerprint or len(calibration.logit_mean) != model.classes:
        raise MismatchError(
            f"{where} belongs to another model ({about.get('model')}), or other weights; run `ottad calibrate` again"
        )
    return calibration


def _assemble(flat: dict[str, Tensor], model: Backbone) -> Calibration:
    groups: dict[str, dict[str, Tensor]] = {"": {}, "normal": {}, "bank": {}, "rehearsed": {}, "spread": {}}
    for path, value in flat.items():
        group, _, name = path.rpartition("/")
        groups.setdefault(group, {})[name] = value if group in ("normal", "bank") else value.to(model.device)
    for name in ("logit_mean", "logit_floor"):
        if model.one_logit and len(groups[""][name]) == 1:  # version 1 gives such a head one class
            groups[""][name] = model.by_class(groups[""][name])
    bank = groups["bank"]
    return Calibration(
        **groups[""],
        normal=Normal(**groups["normal"]) if groups["normal"] else None,
        bank=Bank(list(bank.pop("pixels")), **bank) if bank else None,
        rehearsed=groups["rehearsed"] or None,
        spread=Spread(**groups["spread"]) if groups["spread"] else None,
        warmed={name.removeprefix(_WARMED): each for name, each in groups.items() if name.startswith(_WARMED)},
    )

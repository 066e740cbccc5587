"""What a model sees in good conditions, and the file that keeps it."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ottad.errors import UsageError
from ottad.model.backbone import Backbone

FORMAT = "ottad-calibration"
VERSION = "1"
LEAST_SCENES = 48
FLOOR_QUANTILE = 0.05


@dataclass(frozen=True)
class Calibration:
    scenes: Tensor  # how many different ones it has seen
    variety: Tensor  # the share of distinct classes among its surest answers
    confidence: Tensor
    symptoms: Tensor
    tap_mean: Tensor
    tap_std: Tensor
    logit_mean: Tensor
    logit_floor: Tensor

    @property
    def broad(self) -> bool:
        """Whether its feature statistics describe good conditions, and not just a scene or a few classes."""
        return bool(self.scenes >= LEAST_SCENES and self.variety >= 0.78)

    def to_bytes(self, model: Backbone) -> bytes:
        about = {"format": FORMAT, "version": VERSION, "model": model.name, "fingerprint": model.fingerprint}
        return save({name: value.cpu().contiguous() for name, value in asdict(self).items()}, about)


@lru_cache(maxsize=1)
def load_calibration(path: Path, model: Backbone) -> Calibration:
    """Read once, so that a rollback doesn't depend on the disk."""
    where = f"`adapt.calibration`: {path}"
    try:
        with safe_open(path, "pt", str(model.device)) as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise UsageError(f"{where} was not made by `ottad calibrate`")
            if about.get("version") != VERSION:
                raise UsageError(f"{where} has format version {about.get('version')}; this ottad reads {VERSION}")
            calibration = Calibration(**{name: file.get_tensor(name).clone() for name in file.keys()})  # noqa: SIM118
    except (OSError, SafetensorError, TypeError) as error:
        raise UsageError(f"{where} can't be read: {error}") from None
    if about.get("fingerprint") != model.fingerprint or len(calibration.logit_mean) != model.classes:
        raise UsageError(
            f"{where} belongs to another model ({about.get('model')}), or other weights; run `ottad calibrate` again"
        )
    return calibration

"""The 15 standard corruptions, applied to a clean set on the fly."""

import zlib
from functools import partial

import numpy as np
from PIL import Image

from ottad.errors import UsageError, suggest
from ottad.replay.samples import CORRUPTIONS, Dataset, Domain, Sample
from ottad.stream.geometry import Cutter
from ottad.types import Pixels

INSTALL = 'pip install ".[corrupt]" && pip install --no-deps imagecorruptions-imaug'


def corrupted(clean: Dataset, names: list[str], cut: Cutter) -> Dataset:
    """One domain for each corruption. As in a published set, the frames don't depend on the run's seed."""
    names = list(CORRUPTIONS) if names == ["all"] else names
    for name in names:
        if name not in CORRUPTIONS:
            raise UsageError(f"`replay.corrupt`: there is no corruption `{name}`{suggest(name, CORRUPTIONS)}")
    if clean.severities or clean.sharded:
        raise UsageError("`replay.corrupt` is for clean sets, and this one is already corrupted")
    try:
        import imagecorruptions
    except ImportError:
        raise UsageError(f"`replay.corrupt` needs imagecorruptions. In ottad's folder, run: {INSTALL}") from None
    originals = [sample for domain in clean.domains for sample in domain.samples(0)]

    def load(name: str, severity: int, row: int) -> Pixels:
        seed = zlib.crc32(f"{name} {severity} {row}".encode())
        np.random.seed(seed)  # the library draws from NumPy's global generator, but for these two
        own = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        pixels = Image.fromarray(cut(originals[row].load()))
        return np.asarray(imagecorruptions.corruption_dict[name](pixels, severity, **own)).astype(np.uint8)

    def samples(name: str, severity: int) -> list[Sample]:
        return [sample._replace(load=partial(load, name, severity, row)) for row, sample in enumerate(originals)]

    return Dataset([Domain(name, partial(samples, name)) for name in names], in_order=clean.in_order, severities=True)

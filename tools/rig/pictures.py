"""Made-up frames, and labelled photos."""

import cv2
import numpy as np

SIDE = 32


def pictures(count, seed=0, size=(SIDE, SIDE)):
    """Smooth random colour fields, all different."""
    random = np.random.default_rng(seed)
    fields = random.random((count, 4, 4, 3)) * 160 + random.random((count, 1, 1, 3)) * 95
    return [cv2.resize(field.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC) for field in fields]


def sample_photos():
    from skimage import data

    return [data.chelsea(), data.coffee(), data.stereo_motorcycle()[0], data.rocket()]


class Photos:
    """Labelled 224-pixel photos from a folder of ImageNet class folders."""

    def __init__(self, folder):
        from timm.data import ImageNetInfo

        self.files = sorted(folder.glob("*/*"))
        index = {wnid: number for number, wnid in enumerate(ImageNetInfo().label_names())}
        self.labels = np.array([index[file.parent.name] for file in self.files])

    def one(self, number, corruption=None):
        from imagecorruptions import corrupt
        from PIL import Image

        pixels = np.asarray(Image.open(self.files[number]).convert("RGB"))
        top, left = ((side - 224) // 2 for side in pixels.shape[:2])
        pixels = np.ascontiguousarray(pixels[top : top + 224, left : left + 224])
        np.random.seed(number)
        return corrupt(pixels, corruption_name=corruption, severity=5) if corruption else pixels

    def shuffled(self, count, corruption=None, seed=0):
        order = np.random.RandomState(seed).permutation(len(self.files))[:count]
        return [self.one(number, corruption) for number in order], self.labels[order]


def write_images(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        cv2.imwrite(str(folder / f"{number}.png"), frame[..., ::-1])
    return folder

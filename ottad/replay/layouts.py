"""The benchmarks' published layouts, and plain class folders."""

import re
import tarfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ottad.backends.backbone import Backbone
from ottad.config import tables
from ottad.errors import UsageError
from ottad.replay.manifest import LIMIT_MB, image_sample, read_manifest
from ottad.replay.samples import CORRUPTIONS, Dataset, Domain, Labels, Sample, fixed
from ottad.stream import images
from ottad.types import InputSpec, Pixels

CIFAR_10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_AUTOMOBILES = {"sedan": "automobile", "suv": "automobile"}
_DOMAINNET = ("clipart", "painting", "sketch", "real")
_WNID = re.compile(r"n\d{8}")


def read_dataset(data: Path, model: Backbone) -> Dataset:
    """Tells the layouts apart by their files. For ImageNet-R it also cuts the model down to the set's classes."""
    labels = Labels(model.aliases)
    if not data.is_dir():
        return read_manifest(data, labels)
    folders = _folders(data)
    if (data / "labels.npy").exists():
        return _cifar_c(data, labels)
    if arrays := sorted(data.glob("cifar10.1_*_data.npy")):
        return _cifar_10_1(arrays[-1], labels)
    if lists := [file for name in _DOMAINNET if (file := data / f"{name}_list.txt").exists()]:
        return _domainnet(lists, labels, model.input)
    if shards := sorted(data.glob("serial_*.tar")):
        return Dataset([Domain(s.stem, partial(_shard, s, labels)) for s in shards], in_order=True, sharded=True)
    if corrupted := [data / name for name in CORRUPTIONS if any((data / name / str(s)).is_dir() for s in range(1, 6))]:
        domains = [Domain(folder.name, cache(partial(_imagenet_c, folder, labels))) for folder in corrupted]
        return Dataset(domains, severities=True)
    if folders and not labels.knows(f.name for f in folders) and all(map(_holds_only_folders, folders)):
        warehouse = {*_published_names(folders[0], labels).values()} >= {*CIFAR_10}
        album = images.Album()
        return Dataset([fixed(each.name, _class_folders(each, labels, album)) for each in folders], benchmark=warehouse)
    imagenet = len(folders) >= 200 and all(_WNID.fullmatch(folder.name) for folder in folders)
    if imagenet and len(folders) == 200 and model.classes == 1000:
        model.keep_classes(sorted(labels.index(folder.name, str(folder)) for folder in folders))
        labels = Labels(model.aliases)
    return Dataset([fixed(data.resolve().name, _class_folders(data, labels, images.Album()))], benchmark=imagenet)


def _folders(parent: Path) -> list[Path]:
    return [path for path in images.visible(parent) if path.is_dir()]


def _holds_only_folders(folder: Path) -> bool:
    return bool(_folders(folder)) and not any(p.suffix.lower() in images.SUFFIXES for p in images.visible(folder))


def _published_names(parent: Path, labels: Labels) -> dict[Path, str]:
    """What CIFAR-10-Warehouse means by each folder. Its numbers are in CIFAR-10's order, not the model's."""
    folders = _folders(parent)
    numbers = [int(folder.name) for folder in folders if folder.name.isdecimal()]
    counts_ten = len(folders) == len(CIFAR_10) and numbers in ([*range(10)], [*range(1, 11)])
    if counts_ten and (labels.knows(CIFAR_10) or (labels.unnamed and "cifar" in str(parent.absolute()).lower())):
        return dict(zip(folders, CIFAR_10, strict=True))
    names = {folder: re.sub(r"^\d+[\W_]+", "", folder.name.lower()) for folder in folders}
    return {folder: _AUTOMOBILES.get(name, name) for folder, name in names.items()}


def _class_folders(parent: Path, labels: Labels, album: images.Album) -> list[Sample]:
    samples = []
    for folder, published in _published_names(parent, labels).items():
        name = folder.name
        if published in CIFAR_10 and (name.isdecimal() or not labels.knows([name])):
            name = str(CIFAR_10.index(published)) if labels.unnamed and labels.count == len(CIFAR_10) else published
        if files := images.files_under(folder):
            label = labels.index(name, str(folder))
            samples += [Sample(label, album.add(file), str(file), file.name) for file in files]
    if not samples:
        raise UsageError(f"{parent} has no class folders with images, and is not a benchmark's layout")
    return samples


def _imagenet_c(folder: Path, labels: Labels, severity: int) -> list[Sample]:
    if not (folder / str(severity)).is_dir():
        raise UsageError(f"{folder} has no severity {severity}")
    return _class_folders(folder / str(severity), labels, images.Album())


def _array(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{path} is missing, cut or not a NumPy array: {error}") from None


def _array_samples(path: Path, label_path: Path, labels: Labels, parts: int, part: int) -> list[Sample]:
    """One of the array's `parts` equal parts. Rows are read, not mapped: mapped pages would stay resident."""
    pixels, classes = _array(path), _array(label_path)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or not pixels.flags.c_contiguous:
        raise UsageError(f"{path} should be 8-bit rows x height x width x 3, not {pixels.dtype} {pixels.shape}")
    if classes.shape != (len(pixels),) or len(pixels) % parts:
        raise UsageError(f"{path} has {len(pixels)} rows for {classes.size} labels in {label_path}, in {parts} parts")
    shape, size, offset, count = pixels.shape[1:], pixels[0].size, pixels.offset, len(pixels) // parts

    def load(row: int) -> Pixels:
        return np.fromfile(path, np.uint8, size, offset=offset + row * size).reshape(shape)

    return [
        Sample(labels.checked(int(classes[row]), f"{label_path}, row {row}"), partial(load, row), f"{path}, row {row}")
        for row in range((part - 1) * count, part * count)
    ]


def _cifar_c(folder: Path, labels: Labels) -> Dataset:
    if not (arrays := [file for name in CORRUPTIONS if (file := folder / f"{name}.npy").exists()]):
        raise UsageError(f"{folder} has labels.npy, but no array named after a corruption, such as fog.npy")
    domains = [Domain(file.stem, partial(_array_samples, file, folder / "labels.npy", labels, 5)) for file in arrays]
    return Dataset(domains, severities=True)


def _cifar_10_1(array: Path, labels: Labels) -> Dataset:
    label_path = array.with_name(array.name.replace("_data", "_labels"))
    return Dataset([fixed("cifar10.1", _array_samples(array, label_path, labels, 1, 1))])


def _domainnet(lists: Sequence[Path], labels: Labels, spec: InputSpec) -> Dataset:
    """`real` is the source domain, so it is played only where it is the only one."""

    def squashed(load: Any) -> Pixels:
        top, left = spec.height // 14, spec.width // 14  # 16 pixels at 224
        size = (spec.width + 2 * left, spec.height + 2 * top)
        resized = np.asarray(Image.fromarray(load()).resize(size, Image.Resampling.BILINEAR))
        return resized[top : top + spec.height, left : left + spec.width]

    def read(file: Path, _: int) -> list[Sample]:
        samples, album = [], images.Album()
        for line, text in enumerate(tables.read_text(file, LIMIT_MB).splitlines(), 1):
            if text.strip():
                (name, _space, label), where = text.strip().rpartition(" "), f"{file}, row {line}"
                sample = image_sample(album, file.parent, name, labels.index(label, where), where)
                samples.append(sample._replace(load=partial(squashed, sample.load)))
        return samples

    targets = [file for file in lists if file.name != "real_list.txt"] or lists
    return Dataset([Domain(file.name.removesuffix("_list.txt"), cache(partial(read, file))) for file in targets])


def _shard(path: Path, labels: Labels, _: int) -> list[Sample]:
    def load(offset: int, size: int) -> Pixels:
        return images.decode(np.fromfile(path, np.uint8, size, offset=offset).tobytes())

    pictures, classes = {}, {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                key, _dot, kind = Path(member.name).name.partition(".")
                if kind == "input.jpg":
                    pictures[key] = partial(load, member.offset_data, member.size)
                elif kind == "output.cls" and (file := archive.extractfile(member)):
                    classes[key] = labels.index(file.read(64).decode(errors="replace").strip(), f"{path}, {key}")
    except tarfile.TarError as error:
        raise UsageError(f"{path} is cut or damaged: {error}") from None
    if unpaired := pictures.keys() ^ classes.keys():
        raise UsageError(f"{path}, {min(unpaired)}: it needs both an .input.jpg and an .output.cls")
    return [Sample(classes[key], picture, f"{path}, {key}") for key, picture in pictures.items()]

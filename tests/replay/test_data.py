"""Each reader, on a small set written here in its published layout."""

import csv
import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ottad.config.schema import ReplayConfig
from ottad.errors import UsageError
from ottad.replay.corrupt import corrupted
from ottad.replay.layouts import CIFAR_10, read_dataset
from ottad.replay.manifest import read_manifest
from ottad.replay.protocols import Stream, correlated_order
from ottad.replay.samples import CORRUPTIONS, Labels
from ottad.stream.geometry import Cutter
from tests.support import toy_model
from tools.rig.pictures import pictures, write_images

LABELS = Labels([["open", "n01"], ["closed"], ["half open"]])
CLEAN = "path,label,domain\nimg/0.png,open,fog\nimg/1.png,2,fog\nimg/2.png,,día\n"


@pytest.fixture(scope="module")
def model():
    return toy_model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "img", pictures(3)).parent


def manifest(folder, text):
    (path := folder / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    items = Stream(read_manifest(path, LABELS), ReplayConfig(), 0)
    return [(item.sample.load.args[0].name, item.sample.label, item.domain) for item in items]


def played(data, model, **replay):
    return list(Stream(read_dataset(data, model), ReplayConfig(**replay), 0))


def summary(items):
    return sorted((item.domain, item.sample.label) for item in items)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("/", "\\"),
        CLEAN.replace(",", " , ").replace("path", "Path").replace("label", "LABEL"),
        "Gate frames, March\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace(",2,", ",2.0,").replace("open", "N01"),
        CLEAN.replace(",2,", ",Half_Open,").replace("\n", ",\n"),
    ],
)
def test_a_manifest_as_people_save_it(folder, text):
    assert manifest(folder, text) == [("0.png", 0, "fog"), ("1.png", 2, "fog"), ("2.png", None, "día")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN.replace("1.png", "9.png"), r"m.csv, row 3: there is no image `img/9.png`"),
        (CLEAN.replace("open,fog", 'open,"fog'), 'row 2: a `"` is opened'),
        (CLEAN.replace("open", "opne"), r"row 2: the model has no class `opne`; did you mean `open`"),
        (CLEAN.replace(",2,", ",3,"), "row 3: label 3 doesn't fit a model with 3 classes"),
        (CLEAN.replace("open", "open,wide"), "row 2: more cells"),
        (CLEAN.partition("\n")[2], "needs a header"),
        ("path,label\n", "no rows"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_file_and_row(folder, text, said):
    with pytest.raises(UsageError, match=said):
        manifest(folder, text)


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 2), st.none() | st.integers(0, 2), st.text('ab,;"\té', min_size=1)), min_size=1
    ),
    delimiter=st.sampled_from(",;\t|"),
    order=st.permutations(range(3)),
)
def test_any_written_manifest_reads_back(folder, rows, delimiter, order):
    table = [("path", "label", "domain"), *((f"img/{n}.png", label, domain) for n, label, domain in rows)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([row[i] for i in order] for row in table)
    assert manifest(folder, text.getvalue()) == [
        (f"{n}.png", label, domain.strip() or "all") for n, label, domain in rows
    ]


@given(st.binary(max_size=60) | st.text('img/012.pn,;"\n\0', max_size=40).map(lambda tail: CLEAN + tail))
def test_any_bytes_give_rows_or_a_usage_error(folder, text):
    try:
        assert manifest(folder, text)
    except UsageError as error:
        assert "m.csv" in str(error)


def test_a_name_matches_however_its_accents_are_stored():
    assert Labels([["ouvert"], ["ferm\u00e9"]]).index("Ferme\u0301", "") == 1


def test_a_name_that_two_classes_share_is_refused():
    with pytest.raises(UsageError, match=r"names classes \[0, 1\]"):
        Labels([["crane"], ["crane"]]).index("crane", "")


@pytest.fixture
def cifar_c(tmp_path):
    rows = np.arange(100, dtype=np.uint8)[:, None, None, None] + np.zeros((32, 32, 3), np.uint8)
    for name in ("fog", "shot_noise", "speckle_noise"):
        np.save(tmp_path / name, rows)
    np.save(tmp_path / "labels", np.arange(100) % 4)
    return tmp_path


def test_cifar_c_and_the_protocols(cifar_c, model):
    def rows(**replay):
        return [int(item.sample.load()[0, 0, 0]) for item in played(cifar_c, model, **replay)]

    items = played(cifar_c, model, severity=2)
    assert [item.domain for item in items] == ["shot_noise"] * 20 + ["fog"] * 20
    assert [item.sample.label for item in items] == [row % 4 for row in rows(severity=2)]
    assert [place for place, item in enumerate(items) if item.opens] == [0, 20]
    assert rows()[:20] == rows()[20:] != sorted(rows()[:20]) == list(range(80, 100))
    assert [row // 20 + 1 for row in rows(protocol="gradual", domains=["fog"], limit=1)] == [1, 2, 3, 4, 5, 4, 3, 2, 1]
    mixed = played(cifar_c, model, protocol="mixed")
    assert summary(mixed) == summary(items) and {item.domain for item in mixed[:20]} == {"fog", "shot_noise"}
    assert [row % 4 for row in rows(protocol="correlated", dirichlet=0)[:20]] == sorted(list(range(4)) * 5)


def test_a_cut_array_and_labels_that_do_not_fit(cifar_c, model):
    with pytest.raises(UsageError, match=r"labels.npy, row 83: label 3 doesn't fit"):
        played(cifar_c, toy_model(classes=3))
    (cifar_c / "fog.npy").write_bytes((cifar_c / "fog.npy").read_bytes()[:-5])
    with pytest.raises(UsageError, match=r"fog.npy is missing, cut"):
        played(cifar_c, model)


@pytest.mark.parametrize(("concentration", "fewest", "most"), [(1e-9, 9, 20), (0.1, 12, 60), (100, 80, 100)])
def test_a_smaller_concentration_gives_longer_runs(concentration, fewest, most):
    labels = np.arange(2000) % 10
    order = correlated_order(labels, concentration, np.random.default_rng(0))
    assert sorted(order) == list(range(2000)) and fewest <= np.count_nonzero(np.diff(labels[order])) <= most


def test_cifar_10_1(tmp_path, model):
    np.save(tmp_path / "cifar10.1_v6_data", np.stack(pictures(3)))
    np.save(tmp_path / "cifar10.1_v6_labels", [4, 5, 6])
    assert all(
        np.array_equal(item.sample.load(), pictures(3)[item.sample.label - 4]) for item in played(tmp_path, model)
    )


def test_cifar_10_warehouse(tmp_path, model):
    for place in ("google-red/sedan", "google-red/suv", "google-red/cat", "diffusion/truck"):
        write_images(tmp_path / place, pictures(1))
    assert summary(played(tmp_path, model)) == [
        ("diffusion", 9),
        ("google-red", 1),
        ("google-red", 1),
        ("google-red", 3),
    ]


@pytest.mark.parametrize("name", ["{number}", "{one_more:02}", "{number}_{name}"])
def test_numbered_folders_of_cifar_10_warehouse_keep_their_meaning(tmp_path, name):
    model = toy_model()
    model.aliases = [[each] for each in reversed(CIFAR_10)]
    for number, each in enumerate(CIFAR_10):
        write_images(tmp_path / "bing" / name.format(number=number, one_more=number + 1, name=each), pictures(1))
    for item in played(tmp_path, model):
        number = CIFAR_10.index(meant := model.aliases[item.sample.label][0])
        assert f"/{name.format(number=number, one_more=number + 1, name=meant)}/" in item.sample.where


def test_deep_images_from_one_sensor_share_a_scale(tmp_path, model):
    for place, brightest in {"0/dark": 200, "1/bright": 4000}.items():
        (tmp_path / place).parent.mkdir()
        Image.fromarray(np.full((8, 8), brightest, np.uint16)).save(tmp_path / f"{place}.png")
    assert sorted(int(item.sample.load().max()) for item in played(tmp_path, model)) == [12, 249]


def test_imagenet_c_and_r(tmp_path):
    model = toy_model(classes=1000)
    wnids = [names[-1] for names in model.aliases]
    for place in (
        f"c/fog/5/{wnids[7]}",
        f"c/fog/1/{wnids[8]}",
        f"c/snow/5/{wnids[900]}",
        *(f"r/{w}" for w in wnids[::5]),
    ):
        write_images(tmp_path / place, pictures(1))
    assert [(item.domain, item.sample.label) for item in played(tmp_path / "c", model)] == [("snow", 900), ("fog", 7)]
    with pytest.raises(UsageError, match="no severity 1"):
        played(tmp_path / "c", model, severity=1)
    x = model.to_images(pictures(2))
    whole = model(x).logits
    assert all(wnids[5 * item.sample.label] in item.sample.where for item in played(tmp_path / "r", model))
    assert model.classes == 200 and (model(x).logits == whole[:, ::5]).all()


def test_domainnet(tmp_path, model):
    for label, name in enumerate(["real", "sketch", "clipart"]):
        write_images(tmp_path / name / "my class", pictures(1, size=(90, 40)))
        (tmp_path / f"{name}_list.txt").write_text(f"{name}/my class/0.png {label}\n")
    items = played(tmp_path, model)
    assert [(i.domain, i.sample.label, i.sample.load().shape) for i in items] == [
        ("clipart", 2, (32, 32, 3)),
        ("sketch", 1, (32, 32, 3)),
    ]


def test_ccc(tmp_path, model):
    Image.fromarray(pictures(1)[0]).save(jpeg := io.BytesIO(), "JPEG")
    for shard in range(2):
        with tarfile.open(tmp_path / f"serial_{shard:05}.tar", "w") as archive:
            for n in range(3 * shard, 3 * shard + 3):
                for kind, body in {"info": b"x", "input.jpg": jpeg.getvalue(), "output.cls": b"%d" % n}.items():
                    (member := tarfile.TarInfo(f"sample_{n}.{kind}")).size = len(body)
                    archive.addfile(member, io.BytesIO(body))
    items = played(tmp_path, model)
    assert [item.sample.label for item in items] == list(range(6)) and items[4].sample.load().shape == (32, 32, 3)
    (last := tmp_path / "serial_00001.tar").write_bytes(last.read_bytes()[:1700])
    with pytest.raises(UsageError, match=r"serial_00001.tar"):
        played(tmp_path, model)


def test_every_corruption_applies_and_repeats_exactly(tmp_path, model):
    write_images(tmp_path / "3", pictures(1))
    items = list(Stream(corrupted(read_dataset(tmp_path, model), ["all"], Cutter(model.input)), ReplayConfig(), 0))
    assert tuple(item.domain for item in items) == CORRUPTIONS
    for item in items:
        assert np.array_equal(item.sample.load(), item.sample.load()) and not np.array_equal(
            item.sample.load(), pictures(1)[0]
        )

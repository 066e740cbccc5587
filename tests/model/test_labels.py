import json

import pytest
import timm
from safetensors.torch import save_file

from ottad import Adaptive
from ottad.errors import UsageError
from ottad.model.labels import read_labels
from tests.support import cli
from tools.rig.playing import VIT

NAMES = ["open", "closed", "half open"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "open\nclosed\nhalf open"),
        (".txt", "\ufeffopen \r\n\r\nclosed\r\nhalf open\r\n\r\n"),
        (".txt", "2: half open\n0: open\n1: closed\n"),
        (".txt", "open, closed, half open\n"),
        (".csv", "My gate;\nIndex;Name\n1;closed\n0;open\n;\n2;half open\n"),
        (".csv", 'label,id\n"open",0\nclosed,1\nhalf open,2\n'),
        (".csv", "photos,Index,Name,note\n7,0.0,open\n9,1.0,closed,by day\n0,2.0,half open,\n"),
        (".json", json.dumps(NAMES)),
        (".json", json.dumps([" open ", "closed", "half\xa0open"])),
        (".json", '{"closed": 1, "half open": 2, "open": 0}'),
        (".JSON", '{"id2label": {"0": "open", "2": "half open", "1": "closed"}}'),
        (".yaml", "names:\n  0: open\n  1: closed\n  2: half open"),
    ],
)
def test_labels_however_they_were_saved(tmp_path, suffix, text):
    (path := tmp_path / f"labels{suffix}").write_bytes(text.encode())
    assert read_labels(path, 3) == NAMES


@pytest.mark.parametrize(
    ("text", "said"), [("label\nopen\nclosed\nhalf open", "4 labels"), ("1,open\n2,closed\n3,half open", "from 0 to 2")]
)
def test_labels_that_could_be_shifted_are_refused(tmp_path, text, said):
    (path := tmp_path / "labels.txt").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_labels(path, 3)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_number_that_may_be_part_of_the_name_is_never_dropped(tmp_path, order):
    names = [["0 people", "1 person", "2 people"][number] for number in order]
    (path := tmp_path / "labels.txt").write_text("\n".join(names))
    with pytest.raises(UsageError, match="ambiguous"):
        read_labels(path, 3)
    path.write_text("\n".join(f"{index},{name}" for index, name in enumerate(names)))
    assert read_labels(path, 3) == names


@pytest.mark.parametrize(
    "names", [["1.5 m", "0.5 m", "2.5 m"], ["2:30", "0:15", "1:00"], ["10 mph", "20 mph", "5 mph"]]
)
def test_names_that_start_with_numbers_stay_whole(tmp_path, names):
    (path := tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(path, 3) == names


def test_numbered_folders_as_torchvision_orders_them(tmp_path):
    names = sorted(map(str, range(12)))
    (path := tmp_path / "labels.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
    assert read_labels(path, 12) == names


@pytest.mark.parametrize("text", ['["a", null, "b"]', '{"0": "a", "1": null, "2": "b"}', '["a", " ", "b"]'])
def test_a_class_with_no_name_is_refused(tmp_path, text):
    (path := tmp_path / "labels.json").write_text(text)
    with pytest.raises(UsageError, match="where a class's name"):
        read_labels(path, 3)


def test_a_users_own_1000_classes_are_not_imagenets(tmp_path):
    save_file(
        (net := timm.create_model("test_resnet", num_classes=1000)).state_dict(), file := tmp_path / "w.safetensors"
    )
    check = ["check", "--model", "test_resnet", "--method", "source", f"--set=model.checkpoint={file}"]
    assert "1000: 0, 1, 2" in cli(*check) and "1000: tench" in cli(*check, "--set=model.labels=imagenet")
    assert (Adaptive(net).labels[0], Adaptive(timm.create_model(VIT, pretrained=True)).labels[0]) == ("0", "tench")

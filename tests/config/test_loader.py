import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ottad.config import uris, yaml_text
from ottad.config.loader import load_config, parse_overrides, section_of
from ottad.config.schema import Config
from ottad.errors import UsageError
from tests.support import PASSWORD, PASSWORD_CORE, ROOT, cli
from tools.rig.daemon import command

CLEAN = """\
sources:
  - name: no
    uri: 0
adapt:
  lr: 0.0001
watchdog:
  enabled: false
http:
  listen: off
"""


def load(folder, text):
    (path := folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace("false", "off"),
        CLEAN.replace("false", "No"),
        CLEAN.replace("listen: off", "listen: False"),
        "---\n# mine\n\n" + CLEAN + "budget:\nmodel:\n  # name: x\n\n\n",
    ],
)
def test_a_config_as_people_save_it(tmp_path, text):
    config = load(tmp_path, text)
    assert config == load(tmp_path, CLEAN)
    assert (config.sources[0].name, config.adapt.lr, config.http.listen) == ("no", 1e-4, None)
    assert not config.watchdog.enabled


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("budget: {max_wiat_ms: 3}", "unknown key `budget.max_wiat_ms`; did you mean `max_wait_ms`"),
        ("max_batch: 3", "did you mean `budget.max_batch`"),
        ("sources: [{uri: a, rotat: 90}]", "`sources.0.rotat`; did you mean `rotate`"),
        ("budget: {max_batch: many}", "`budget.max_batch` should be a valid integer"),
        ("budget: {max_batch: true}", "`budget.max_batch` should be a number"),
        ("budget: {max_batch: 0}", "`budget.max_batch` should be greater than or equal to 1"),
        ("budget: {max_wait_ms: 12:30}", "`budget.max_wait_ms` should be a valid number"),
        ("budget: {compute_ratio: 0.5}", "`budget.compute_ratio`"),
        ("adapt: {lr: .nan}", "`adapt.lr` should be a finite number"),
        ("adapt:\n  lr: 1\n  lr: 2", "line 3, column 3: duplicate key `lr`"),
        ("adapt:\n\tlr: 1", "not tabs"),
        ("adapt: tent", "`adapt` should be a section"),
        ("- a", "should hold sections"),
        ("sources: [{name: a/b, uri: x}]", "`sources.0.name`"),
        ("sources: [{name: a, uri: x}, {name: a, uri: y}]", "two sources named `a`"),
        ("sources: [{uri: x, roi: [0.5, 0, 0.6, 1]}]", "`sources.0.roi`"),
        ("sources: [{name: a}]", "`sources.0.uri` is missing"),
        ("control: {endpoint: 'tcp://127.0.0.1:1'}", "`control.endpoint` should be ipc://"),
        (f"publish: {{endpoint: 'ipc:///{'x' * 200}'}}", "over 107 bytes"),
        ("http: {listen: 9555}", "`http.listen` should have an address and a port"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("#" * 300_000, "256 KiB"),
        ("a: " + "[" * 50_000, "16 levels"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        (yaml.safe_dump({"sources": [f"{n}.mp4" for n in range(1025)]}), "at most 1024"),
    ],
    ids=["size", "nesting", "aliases", "sources"],
)
def test_limits(tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        load(tmp_path, text)


def test_a_quoted_rotation_is_a_number(tmp_path):
    assert load(tmp_path, "sources: [{uri: 0, rotate: '90'}]").sources[0].rotate == 90


def test_leading_zeros_are_not_octal(tmp_path):
    assert load(tmp_path, "budget: {max_batch: 010}").budget.max_batch == 10


def test_paths_start_at_the_file_or_for_flags_here(tmp_path, monkeypatch):
    (file := tmp_path / "etc" / "c.yaml").parent.mkdir()
    file.write_text("model: {labels: a.txt, name: 'local-dir:m'}\nsources: [clip.mp4, clip.avi, 'rtsp://h/x']")
    monkeypatch.chdir(tmp_path)
    config = load_config(file, parse_overrides(["adapt.calibration=b", "sources.1.rotate=90"]))
    assert (config.model.labels, config.adapt.calibration) == (file.parent / "a.txt", tmp_path / "b")
    assert config.model.name == f"local-dir:{file.parent}/m"
    assert [(s.name, s.rotate) for s in config.sources] == [("clip", 0), ("clip-1", 90), ("cam2", 0)]


KEYS = [
    f"{name}.{key}" for name, field in Config.model_fields.items() for key in section_of(field.annotation).model_fields
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=12)
    | st.sampled_from(["~x", "a\0", "90"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["uri", "name", "roi", "x"]), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*KEYS, *Config.model_fields]), VALUES, max_size=3))
def test_any_values_give_a_config_or_a_usage_error(overrides):
    try:
        config = load_config(None, overrides)
    except UsageError as error:
        assert "`" in str(error)
    else:
        assert config.budget.max_batch >= 1


@given(text=st.binary(max_size=40) | st.text("ab:-[]{}&*!?|>'\"#<, \n\t01", max_size=30))
def test_any_bytes_give_a_config_or_a_usage_error(tmp_path, text):
    try:
        assert isinstance(load(tmp_path, text), Config)
    except UsageError as error:
        assert str(error)


MISTYPED = [
    "rtsp://u:{}@h/x",
    "rtsp:/u:{}@h/x",
    "rtps://u:{}@h/x",
    "rtsp//u:{}@h",
    "u:{}@h/x",
    "rtsp://u:{}",
    "rtsp:/u:{}",
]
MISTYPED += ["http://h/x?user=u&pass={}", "rtsp://h/user=u_password={}", "rtsp://u;{}@h/x", "rtsp://u:{}.h/x"]


@pytest.mark.parametrize("password", [PASSWORD, PASSWORD_CORE, f"a@{PASSWORD_CORE}"])
@pytest.mark.parametrize("form", MISTYPED)
def test_no_form_of_a_url_shows_its_password(form, password):
    uri = form.format(password)
    assert PASSWORD_CORE not in uris.redact(uri)
    try:
        (source,) = load_config(None, {"sources": [uri]}).sources
        shown = source.name + uris.redact(source.uri)
    except UsageError as error:
        shown = str(error)
    assert PASSWORD_CORE not in shown


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", f"rtsp://u:{PASSWORD}@h/x"],
        ["run", "--source", f"rtsp:/u:{PASSWORD}@h"],
        ["check", f"--set=rtsp://u:{PASSWORD}@h"],
    ],
    ids=["no flag", "one slash", "no key"],
)
def test_a_usage_error_exits_2_with_no_traceback_or_password(arguments):
    result = command(*arguments)
    assert result.returncode == 2 and result.stderr.startswith("ottad: ")
    assert "Traceback" not in result.stderr and PASSWORD_CORE not in result.stderr


def test_a_parse_error_gives_the_place_but_not_the_line(tmp_path):
    with pytest.raises(UsageError, match="line 2") as caught:
        load(tmp_path, f"sources:\n  - uri: rtsp://u:{PASSWORD_CORE}: x@h")
    assert PASSWORD_CORE not in str(caught.value)


def test_passwords_are_escaped_once_wherever_they_come_from(tmp_path, monkeypatch):
    assert uris.with_password("rtsp://u:p@s/s@h/x", None) == uris.with_password("rtsp://u:p%40s%2Fs@h/x", None)
    (tmp_path / "door").write_text("50%@\n")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert uris.with_password("rtsp://u@h/x", uris.read_password("", None, "door")) == "rtsp://u:50%25%40@h/x"


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_the_examples_load(file):
    assert load_config(file) != Config()


def test_init_writes_what_was_given_and_valid_comments(tmp_path):
    file, flags = tmp_path / "o.yaml", ["--source", "rtsp://u:a #b@h/x", "--source", "0", "--set=http.listen=off"]
    cli("init", file, *flags, "--labels", "l.txt")
    config = load_config(file)
    assert [source.uri for source in config.sources] == ["rtsp://u:a #b@h/x", "0"]
    assert config.model.labels == Path("l.txt").absolute() and config.http.listen is None
    assert file.stat().st_mode & 0o007 == 0
    with pytest.raises(UsageError, match="exists"):
        cli("init", file)
    cli("init", bare := tmp_path / "bare.yaml")
    assert load_config(bare) == Config()
    bare.write_text(re.sub(r"(?m)^(  )?# (?!ottad)", r"\1", bare.read_text()))
    assert load_config(bare).budget.gflops_per_s == 40 and load_config(bare).sources[0].name == "door"


def test_the_schema_accepts_a_config_and_refuses_an_unknown_key():
    schema = json.loads(cli("schema", "config"))
    for file in (ROOT / "configs").glob("*.yaml"):
        jsonschema.validate(yaml_text.parse(file.read_text(), ""), schema)
    jsonschema.validate({"sources": ["a.mp4", {"uri": 0}], "http": {"listen": False}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"budget": {"max_bach": 1}}, schema)


@pytest.mark.parametrize(
    "uri",
    [
        "http://u:secret@127.0.0.1:8001/snap?by=a@127.0.0.1:8002/",
        "http://u:secret@cam/snap?by=a@elsewhere/",
        "rtsp://u@cam.example:554/a@b",
        "http://cam:8001/a@b",
    ],
)
def test_a_uri_that_could_name_two_hosts_is_refused(uri):
    with pytest.raises(UsageError, match="two hosts"):
        load_config(None, {"sources": [uri]})
    assert load_config(None, {"sources": ["%40".join(uri.rsplit("@", 1))]}).sources


@pytest.mark.parametrize("uri", ["rtsp://h/user=u_password=p", "gstreamer:rtspsrc user-pw=p ! appsink"])
def test_init_keeps_a_password_in_any_place_from_other_accounts(tmp_path, uri):
    cli("init", tmp_path / "o.yaml", "--source", uri)
    assert (tmp_path / "o.yaml").stat().st_mode & 0o007 == 0

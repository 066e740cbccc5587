import pytest

from ottad.config.feeds import choose_feed, feeds_of
from ottad.errors import UsageError
from tools.rig.playing import configured

A, B, C = ({"name": name, "roi": [place / 4, 0, 0.25, 1]} for place, name in enumerate("abc"))
OTHER = {"model": {"name": "resnet18"}}


def config_with(*sources, **more):
    return configured(sources=[{"name": f"s{n}", "uri": "0"} | each for n, each in enumerate(sources)], **more)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({"regions": [A | {"roi": [0.9, 0, 0.2, 1]}]}, "`sources.0.regions.0.roi` .* inside the frame"),
        ({"regions": [A | {"roi": [-0.1, 0, 0.2, 1]}]}, "`sources.0.regions.0.roi.0`"),
        ({"regions": [A, B | {"roi": [0.5, 0.5, 0, 0.1]}]}, "`sources.0.regions.1.roi` is empty"),
        ({"regions": [{"name": "a"}]}, "`sources.0.regions.0.roi` is missing"),
        ({"regions": [A, B, A]}, "`sources.0.regions` has two regions named `a`"),
        ({"regions": [A | {"name": "a/b"}]}, "`sources.0.regions.0.name`"),
        ({"regions": [A], "roi": A["roi"]}, "`sources.0.regions` can't go with"),
    ],
)
def test_a_bad_region_is_refused_by_its_key(source, said):
    with pytest.raises(UsageError, match=said):
        config_with(source)


def test_the_limit_is_on_all_views_together():
    many = {"regions": [A | {"name": str(number)} for number in range(512)]}
    assert sum(len(feed.boxes) for feed in feeds_of(config_with(many, many))) == 1024
    with pytest.raises(UsageError, match="1025 views"):
        config_with(many, many, {})


def test_regions_share_a_feed_unless_their_model_or_calibration_differs():
    config = config_with({"regions": [A, B | OTHER, C]}, OTHER, model__device="cpu", adapt__calibration="/c")
    usual, other, second = feeds_of(config)
    assert [list(feed.boxes) for feed in (usual, other, second)] == [["a", "c"], ["b"], [""]]
    assert (usual.state_name, second.state_name) == ("s0", "s1") and other.state_name.startswith("s0+")
    assert other.setup == second.setup and other.config.model.device == "cpu"
    assert (str(usual.config.adapt.calibration), other.config.adapt.calibration) == ("/c", None)


def test_sources_share_a_state_only_with_those_of_their_own_model():
    names = [feed.state_name for feed in feeds_of(config_with({}, OTHER, {}, OTHER, adapt__per_source=False))]
    assert names[0] == names[2] == "+shared" != names[1] == names[3]


def test_a_source_must_be_named_only_if_they_differ():
    assert choose_feed(config_with({"rotate": 90}, {"rotate": 90}), None).source.rotate == 90
    for differing in ({"rotate": 90}, {"roi": A["roi"]}, {"regions": [A]}, OTHER):
        with pytest.raises(UsageError, match="give --source s0"):
            choose_feed(config_with({}, differing), None)
    config = config_with({}, {"regions": [A, B | OTHER, C]})
    assert list(choose_feed(config, "s1").boxes) == ["a", "c"]
    assert choose_feed(config, "s1/b").config.model.name == "resnet18"
    assert choose_feed(config, "s1/b", precut=True).boxes == {"": (0, 0, 1, 1)}
    for name, said in {"s2": "no source `s2`", "s1/d": "no region `d`"}.items():
        with pytest.raises(UsageError, match=said):
            choose_feed(config, name)

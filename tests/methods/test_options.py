import pytest

from ottad.engine import Engine
from ottad.errors import UsageError
from tests.support import toy_model
from tools.rig.playing import configured


@pytest.fixture
def model():
    return toy_model()


def adapter(model, name, **options):
    return Engine(model, configured(adapt__method=name, adapt__options=options)).adapter


def test_an_unknown_or_impossible_option_is_named(model):
    with pytest.raises(UsageError, match=r"`adapt.options.restor`; did you mean `restore`"):
        adapter(model, "cotta", restor=0)
    with pytest.raises(UsageError, match=r"adapt.options.teacher_momentum"):
        adapter(model, "i-cotta", teacher_momentum=2)


def test_options_are_settings_and_never_state(model):
    state = adapter(model, "cotta", restore=0.5, teacher_momentum=0.9).state_dict()
    later = adapter(model, "cotta", restore=0.25, teacher_momentum=0.8)
    later.load_state_dict(state | {"restore": 0.5}, model.device)
    assert "restore" not in state and (later.restore, later.teacher.momentum) == (0.25, 0.8)

"""Adapted weights as a folder that plain timm loads."""

from pathlib import Path

from ottad.config.feeds import SHARED, choose_feed, feeds_of
from ottad.config.schema import Config
from ottad.engine import Engine, open_model
from ottad.engine.store import Store, UnusableStateError, owner
from ottad.errors import UsageError, suggest
from ottad.model.foreign import Foreign
from ottad.model.saving import save_for_timm


def saved_engine(config: Config, source: str | None) -> Engine:
    """The engine as the daemon last saved it. `source` may be left out where only one state is saved."""
    saved = sorted(path.stem for path in config.state.dir.glob("*.safetensors"))
    if not saved:
        raise UsageError(
            f"{config.state.dir} has no saved state; the daemon saves at exit and every `state.save_every_s`"
        )
    config, name = _whose(config, source or (saved[0] if len(saved) == 1 else ""))
    if name not in saved:
        raise UsageError(f"--source should name a source with saved state{suggest(name, saved)}")
    model = open_model(config)
    store, engine = Store(config.state.dir, owner(model, config.adapt)), Engine(model, config)
    try:
        engine.restore(store.load(name))
    except UnusableStateError as error:
        raise UsageError(f"can't export {store.path(name)}: {error}") from None
    return engine


def _whose(config: Config, name: str) -> tuple[Config, str]:
    """The settings and the name of a state. The daemon may have had its sources from flags, and not from `config`."""
    if name.partition("/")[0] in [source.name for source in config.sources]:
        feed = choose_feed(config, name)
        return feed.config, feed.state_name
    if known := next((feed for feed in feeds_of(config) if feed.state_name == name), None):
        return known.config, name
    return config, name if config.adapt.per_source else SHARED


def export(engine: Engine, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty")
    model = engine.model
    if isinstance(model.net, Foreign):
        raise UsageError(f"only timm's models can be exported, and {model.name} isn't one")
    save_for_timm(model, folder, engine.adapter.exported())

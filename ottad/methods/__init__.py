"""Every method by name: ours, the published ones, and any that a package adds under `ottad.methods`."""

from importlib.metadata import entry_points

from ottad.adapt.adapter import Adapter
from ottad.auto.method import Auto
from ottad.errors import UsageError, suggest
from ottad.methods import (
    adacontrast,
    baselines,
    branching,
    conjugate,
    consistency,
    cotta,
    decorating,
    deyo,
    eta,
    labelling,
    matching,
    memo,
    prompting,
    prototypes,
    renormalising,
    reservoirs,
    roid,
    rotta,
    sar,
    statistics_only,
    tesla,
)

BUILT_IN: dict[str, type[Adapter]] = {
    "auto": Auto,
    "source": baselines.Source,
    "norm": baselines.Norm,
    "tent": baselines.Tent,
    "eta": eta.Eta,
    "eata": eta.Eata,
    "rdumb": eta.RDumb,
    "sar": sar.Sar,
    "deyo": deyo.Deyo,
    "conj-ce": conjugate.ConjugateCe,
    "conj-poly": conjugate.ConjugatePoly,
    "memo": memo.Memo,
    "tast": prototypes.Tast,
    "t3a": prototypes.T3a,
    "lame": baselines.Lame,
    "roid": roid.Roid,
    "cmf": roid.Cmf,
    "cotta": cotta.Cotta,
    "rotta": rotta.Rotta,
    "adacontrast": adacontrast.AdaContrast,
    "petal": cotta.Petal,
    "i-cotta": cotta.ICotta,
    "i-rotta": rotta.IRotta,
    "i-adacontrast": adacontrast.IAdaContrast,
    "i-petal": cotta.IPetal,
    "i-consistency": cotta.IConsistency,
    "i-contrastive": adacontrast.IContrastive,
    "delta": renormalising.Delta,
    "gprebn": renormalising.GpreBn,
    "mecta": renormalising.Mecta,
    "ersk": renormalising.Ersk,
    "dua": statistics_only.Dua,
    "mixnorm": statistics_only.MixNorm,
    "neo": statistics_only.Neo,
    "note": reservoirs.Note,
    "sotta": reservoirs.Sotta,
    "realm": eta.Realm,
    "ttc": labelling.Ttc,
    "ecl": labelling.Ecl,
    "musla": labelling.Musla,
    "tsd": labelling.Tsd,
    "pad": labelling.Pad,
    "ttpr": consistency.Ttpr,
    "tipi": consistency.Tipi,
    "spa": consistency.Spa,
    "tesla": tesla.Tesla,
    "cfa": matching.Cfa,
    "foa": prompting.Foa,
    "dept": prompting.Dept,
    "slr": decorating.Slr,
    "dn": decorating.Dn,
    "vida": branching.Vida,
    "ecotta": branching.Ecotta,
    "tpt": prompting.Tpt,
}


def names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group="ottad.methods").names - BUILT_IN.keys())]


def find(name: str) -> type[Adapter]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    for entry in entry_points(group="ottad.methods", name=name):
        try:
            method = entry.load()
        except (ImportError, AttributeError) as error:
            raise UsageError(f"`adapt.method`: can't load `{name}` from {entry.value}: {error}") from None
        if not (isinstance(method, type) and issubclass(method, Adapter)):
            raise UsageError(f"`adapt.method`: {entry.value} should be a subclass of ottad.adapt.adapter.Adapter")
        return method
    raise UsageError(f"`adapt.method`: there is no method `{name}`{suggest(name, names())}")

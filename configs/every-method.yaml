# Every method on a short excerpt, small enough for two cores. Views and EATA's warm-up are cut to suit.
#   ottad sweep DATA --config configs/every-method.yaml --set adapt.calibration=FILE --out results
model:
  name: vit_tiny_patch16_224.augreg_in21k_ft_in1k
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
  limit: 96
sweep:
  only_suited: true
  runs:
    - {adapt.method: auto}
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: tent}
    - {adapt.method: eta}
    - {adapt.method: eata, adapt.options: {fisher_frames: 64}}
    - {adapt.method: rdumb}
    - {adapt.method: sar}
    - {adapt.method: deyo}
    - {adapt.method: conj-ce}
    - {adapt.method: conj-poly}
    - {adapt.method: memo, adapt.options: {views: 4}}
    - {adapt.method: tast}
    - {adapt.method: t3a}
    - {adapt.method: lame}
    - {adapt.method: roid}
    - {adapt.method: cmf}
    - {adapt.method: cotta, adapt.options: {views: 4}}
    - {adapt.method: rotta}
    - {adapt.method: adacontrast}
    - {adapt.method: petal, adapt.options: {views: 4}}
    - {adapt.method: i-cotta, adapt.options: {views: 4}}
    - {adapt.method: i-rotta}
    - {adapt.method: i-adacontrast}
    - {adapt.method: i-petal, adapt.options: {views: 4}}
    - {adapt.method: i-consistency}
    - {adapt.method: i-contrastive}
    - {adapt.method: delta}
    - {adapt.method: gprebn}
    - {adapt.method: mecta}
    - {adapt.method: ersk}
    - {adapt.method: dua}
    - {adapt.method: mixnorm}
    - {adapt.method: neo}
    - {adapt.method: note}
    - {adapt.method: sotta}
    - {adapt.method: realm}
    - {adapt.method: ttc}
    - {adapt.method: ecl}
    - {adapt.method: musla}
    - {adapt.method: tsd}
    - {adapt.method: pad}
    - {adapt.method: ttpr}
    - {adapt.method: tipi}
    - {adapt.method: spa}
    - {adapt.method: tesla}
    - {adapt.method: cfa}
    - {adapt.method: foa}
    - {adapt.method: dept}
    - {adapt.method: slr}
    - {adapt.method: dn}
    - {adapt.method: vida}
    - {adapt.method: ecotta}
    - {adapt.method: tpt}

# AdaContrast: DomainNet-126, from real to each other domain.
#   ottad sweep DomainNet-126 --config configs/papers/adacontrast-domainnet-126.yaml --out results/adacontrast-domainnet-126
model:
  name: local-dir:domainnet-model   # yours, trained on `real`
budget:
  max_batch: 128
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: reset
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: tent}
    - {adapt.method: adacontrast, adapt.options.crop: true}

# ROID and CMF: continual ImageNet-C. Their other tables take --protocol mixed or correlated.
#   ottad sweep ImageNet-C --config configs/papers/roid-cmf-imagenet-c.yaml --out results/roid-cmf-imagenet-c
model:
  name: resnet50.tv_in1k
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
  limit: 5000
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: lame}
    - {adapt.method: tent}
    - {adapt.method: eata}
    - {adapt.method: sar}
    - {adapt.method: cotta}
    - {adapt.method: rotta}
    - {adapt.method: adacontrast}
    - {adapt.method: roid}
    - {adapt.method: cmf}

# Intransigent Teachers: ImageNet-C, 20 times over with no reset. For CCC, add --loops 1.
#   ottad sweep ImageNet-C --config configs/papers/intransigent-imagenet-c.yaml --out results/intransigent-imagenet-c
model:
  name: resnet50.tv_in1k
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
  loops: 20
  limit: 5000
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: tent}
    - {adapt.method: eata}
    - {adapt.method: sar}
    - {adapt.method: rdumb}
    - {adapt.method: memo}
    - {adapt.method: cotta}
    - {adapt.method: i-cotta}
    - {adapt.method: rotta}
    - {adapt.method: i-rotta}
    - {adapt.method: adacontrast}
    - {adapt.method: i-adacontrast}
    - {adapt.method: petal}
    - {adapt.method: i-petal}

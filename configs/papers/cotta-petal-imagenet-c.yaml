# CoTTA and PETAL: continual ImageNet-C.
#   ottad sweep ImageNet-C --config configs/papers/cotta-petal-imagenet-c.yaml --out results/cotta-petal-imagenet-c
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
    - {adapt.method: tent}
    - {adapt.method: cotta}
    - {adapt.method: petal}

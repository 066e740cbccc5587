# Tent and EATA: ImageNet-C, with a reset at each corruption.
#   ottad sweep ImageNet-C --config configs/papers/tent-eata-imagenet-c.yaml --out results/tent-eata-imagenet-c
model:
  name: resnet50.tv_in1k
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: reset
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: tent}
    - {adapt.method: eta}
    - {adapt.method: eata}

# MEMO: ImageNet-R, one frame at a time.
#   ottad sweep ImageNet-R --config configs/papers/memo-imagenet-r.yaml --out results/memo-imagenet-r
model:
  name: resnet50.tv_in1k
budget:
  max_batch: 1
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: memo}

# SAR and DeYO: ImageNet-C on ViT-B, with a reset at each corruption.
#   ottad sweep ImageNet-C --config configs/papers/sar-deyo-imagenet-c.yaml --out results/sar-deyo-imagenet-c
model:
  name: vit_base_patch16_224.augreg2_in21k_ft_in1k
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: reset
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: tent, adapt.lr: 1e-3}
    - {adapt.method: eata, adapt.lr: 1e-3}
    - {adapt.method: sar, adapt.lr: 1e-3}
    - {adapt.method: deyo, adapt.lr: 1e-3}

# The survey of online adaptation with vision transformers (Wang et al.), on ImageNet-C. It also uses batch 1.
#   ottad sweep ImageNet-C --config configs/papers/survey-imagenet-c.yaml --out results/survey-imagenet-c
model:
  name: vit_base_patch16_224.augreg2_in21k_ft_in1k
budget:
  max_batch: 16
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: reset
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: tent, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.threshold: 0.92, adapt.options.restore: 0.01}
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.threshold: 0.92, adapt.options.restore: 0}
    - {adapt.method: sar, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: conj-ce, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.temperature: 2}
    - {adapt.method: conj-poly, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.temperature: 2}
    - {adapt.method: memo, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.views: 32}
    - {adapt.method: rotta}
    - {adapt.method: tast}

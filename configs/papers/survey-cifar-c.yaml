# The same survey on CIFAR-10-C. It also fits CIFAR-100-C, CIFAR-10.1 and CIFAR-10-Warehouse.
#   ottad sweep CIFAR-10-C --config configs/papers/survey-cifar-c.yaml --out results/survey-cifar-c
model:
  name: local-dir:cifar-model   # yours: timm has no CIFAR weights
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
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.threshold: 0.92, adapt.options.restore: 0.01, adapt.options.symmetric: false}
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.threshold: 0.92, adapt.options.restore: 0, adapt.options.symmetric: false}
    - {adapt.method: sar, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: conj-ce, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.temperature: 2}
    - {adapt.method: conj-poly, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.temperature: 2}
    - {adapt.method: memo, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.trainable: norm, adapt.options.views: 32}
    - {adapt.method: rotta}
    - {adapt.method: tast}

# RoTTA and LAME: CIFAR-10-C with classes that arrive in runs.
#   ottad sweep CIFAR-10-C --config configs/papers/rotta-lame-cifar-10-c.yaml --out results/rotta-lame-cifar-10-c
model:
  name: local-dir:cifar-model   # yours: timm has no CIFAR weights
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: correlated
  dirichlet: 0.1
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: lame}
    - {adapt.method: tent, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.threshold: 0.92, adapt.options.symmetric: false, adapt.options.restore: 0.01}
    - {adapt.method: rotta}

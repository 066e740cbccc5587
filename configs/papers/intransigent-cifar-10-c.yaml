# Intransigent Teachers: CIFAR-10-C, 20 times over with no reset.
#   ottad sweep CIFAR-10-C --config configs/papers/intransigent-cifar-10-c.yaml --out results/intransigent-cifar-10-c
model:
  name: local-dir:cifar-model   # yours: timm has no CIFAR weights
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
  loops: 20
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: tent, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: eata, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.anchor: 1}
    - {adapt.method: sar, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: rdumb, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.threshold: 0.92, adapt.options.symmetric: false, adapt.options.restore: 0.01}
    - {adapt.method: i-cotta, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.threshold: 0.92, adapt.options.symmetric: false, adapt.options.restore: 0.01}
    - {adapt.method: rotta}
    - {adapt.method: i-rotta}
    - {adapt.method: adacontrast}
    - {adapt.method: i-adacontrast}
    - {adapt.method: petal, adapt.optimizer: adam, adapt.lr: 1e-3, adapt.options.threshold: 0.92, adapt.options.symmetric: false, adapt.options.restore: 0.03}
    - {adapt.method: i-petal, adapt.optimizer: adam, adapt.lr: 1e-4, adapt.options.threshold: 0.92, adapt.options.symmetric: false, adapt.options.restore: 0.03}

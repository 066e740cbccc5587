# Conjugate pseudo-labels, T3A and TAST: CIFAR-10-C, with a reset at each corruption.
#   ottad sweep CIFAR-10-C --config configs/papers/conjugate-t3a-tast-cifar-10-c.yaml --out results/conjugate-t3a-tast-cifar-10-c
model:
  name: local-dir:cifar-model   # yours: timm has no CIFAR weights
budget:
  max_batch: 200
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: reset
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: tent, adapt.optimizer: adam, adapt.lr: 1e-3}
    - {adapt.method: conj-ce}
    - {adapt.method: conj-poly, adapt.options.epsilon: 6}
    - {adapt.method: t3a}
    - {adapt.method: tast}

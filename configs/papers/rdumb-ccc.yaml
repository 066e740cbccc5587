# RDumb: a CCC stream.
#   ottad sweep CCC/baseline_20_transition+speed_1000_seed_44 --config configs/papers/rdumb-ccc.yaml --out results/rdumb-ccc
model:
  name: resnet50.tv_in1k
budget:
  max_batch: 64
watchdog:
  enabled: false   # the papers have none
replay:
  protocol: continual
sweep:
  runs:
    - {adapt.method: source}
    - {adapt.method: norm}
    - {adapt.method: tent}
    - {adapt.method: eta}
    - {adapt.method: eata}
    - {adapt.method: cotta}
    - {adapt.method: rdumb}

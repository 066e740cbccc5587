# A published method in place of `auto`. `ottad methods` lists them, and `ottad methods NAME` their options.
adapt:
  method: tent
  lr: 1e-4          # used as it is; leave it out for the published rate, scaled to the batch
  trainable: norm
budget:
  max_batch: 32
  max_wait_ms: 500  # larger batches adapt better, and cost latency

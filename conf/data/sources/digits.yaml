# Additions as prompt and completion, so that only the answer is trained on.
digits:
  dataset:
    _target_: lightning_sampling.demo.data.additions
  val_split: 100
  fraction: null
  max_samples: 200
  weight: null
  resample: rotate

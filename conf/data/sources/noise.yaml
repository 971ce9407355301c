# Random letters, which no model can predict.
noise:
  dataset:
    _target_: lightning_sampling.demo.data.random_letters
  val_split: 40
  fraction: null
  max_samples: 200
  weight: null
  resample: rotate

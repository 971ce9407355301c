# Functions from the standard library.
code:
  dataset:
    _target_: lightning_sampling.demo.data.library_code
  val_split: 20
  fraction: null
  max_samples: 600
  weight: null
  resample: rotate

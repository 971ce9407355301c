# Python's own help topics.
prose:
  dataset:
    _target_: lightning_sampling.demo.data.help_topics
  val_split: 40
  fraction: 0.25
  max_samples: null
  weight: null
  resample: rotate

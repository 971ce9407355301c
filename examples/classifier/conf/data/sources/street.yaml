# These are many and noisy, so each epoch takes another half.
street:
  path: data/street
  transform: {_target_: pictures.to_tensor, size: 16}
  train_transform: pictures.flip
  val_split: 0.1
  stratify_by: label
  fraction: 0.5

# These pictures are few and clean, so each epoch has all of them.
studio:
  path: data/studio
  transform: {_target_: pictures.to_tensor, size: 16}
  train_transform: pictures.flip
  val_split: 0.2
  stratify_by: label
  fraction: null

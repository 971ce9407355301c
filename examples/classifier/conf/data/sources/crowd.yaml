# A manifest has a row for each picture. One owner's pictures are all trained on, or all held out.
crowd:
  path: data/crowd.csv
  transform: {_target_: pictures.load, size: 16}
  train_transform: pictures.flip
  val_split: 0.2
  hold_out_by: owner
  max_samples: 60

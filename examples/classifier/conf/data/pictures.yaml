defaults:
  - _self_
  - sources: [studio, street, crowd]

_target_: lightning_sampling.SamplingDataModule
# Without this, Hydra would call the sources' functions at once, with no row.
_recursive_: false

batch_size: 16
num_workers: 2
# The folders name their classes, and the manifest has them as text. This numbers both alike.
classes: [circle, cross, square]

# The English part of C4, streamed from the Hugging Face Hub.
c4:
  path: allenai/c4
  load:
    name: en
  streaming: true
  shuffle_buffer: 10000
  fields:
    text: text
  val_split: validation
  max_val_samples: 1000
  max_samples: 100000
  weight: null

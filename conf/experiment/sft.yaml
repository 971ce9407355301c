# @package _global_
# Add your files with +data.sources.mine.path=chats.jsonl
defaults:
  - override /data/sources: []
  - override /model: causal_lm

data:
  batch_size: 1
  lm:
    tokenizer: ${model.name}
    max_length: 1024
    # A longer row is left out and counted, since a cut answer would teach the model not to stop.
    overflow: drop

trainer:
  max_epochs: 1
  log_every_n_steps: 1

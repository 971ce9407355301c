defaults:
  - sampling
  - _self_
  - override sources: [prose, code]

batch_size: 16
lm:
  tokenizer: bytes
  max_length: 128
  packing: best_fit
  overflow: null
  train_on: all
  prompts_only: false
  keep: null
  keep_per_token: null
  pad_id: null
  pad_side: null
  pad_to_multiple_of: null
  chat_template: null
  template_args: null
  stop_token: null
  varlen: auto
  allow_leaks: false
  allow_dropped: null

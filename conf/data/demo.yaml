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
  pad_id: null
  pad_side: right
  pad_to_multiple_of: null
  chat_template: null
  template_args: null
  stop_token: null
  varlen: auto

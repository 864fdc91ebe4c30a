# @package _global_
# The hyper-parameters published for Qwen3-4B and Qwen3-8B in the DSpark paper. Not yet run by us.
# The number of epochs, the micro-batch caps and the checkpoint interval are our own choices.
drafter: {layers: 5, proposals: 7, mask_token_id: 151669}
data:
  path: outputs/regenerate/data.jsonl
  max_length: 4096
  template_options: {enable_thinking: false}
train:
  epochs: 6
  batch_size: 512
  anchors: 512
  learning_rate: 6.0e-4
  warmup: 0.04
  rate_schedule: cosine
  head_coverage: null
  clip: 1.0
  copy_target_layers: false
  narrow_correction: false
  row_tokens: 8192
  row_blocks: 1024
  checkpoint_every: 100
  compile: true
eval: {every: 500}
decode: {max_new_tokens: 512}
regenerate: {max_new_tokens: 4096, batch_size: 256}

# Written by blockdraft train, which replaces this file when it runs here again.
output_dir: /tmp/release2/build
seed: 0
draft: null
checkpoint: null
target:
  path: /tmp/release2/target
  engine: transformers
  trust_remote_code: false
  tensor_parallel: 1
  options: {}
drafter:
  kind: dfly
  layers: 1
  proposals: 3
  taps: null
  mask_token_id: null
  layer_types: null
  sliding_window: null
  is_causal: null
  intermediate_size: 32
  num_attention_heads: null
  num_key_value_heads: null
  head_dim: null
  rms_norm_eps: null
  max_position_embeddings: null
  rope_parameters: null
data:
  path: /tmp/release2/build/data.jsonl
  weights: null
  config: null
  split: train
  revision: null
  limit: null
  encoding: utf-8
  columns:
    messages: null
    prompt: null
    response: null
  template_options: {}
  max_length: 2048
  last_turn_only: false
  preview: 0
  max_skipped: 0.25
  cache_dir: null
  workers: null
schedule:
  stages:
    lk:
      terms:
        lk_hybrid: 1.0
      weighting: dpace
      own_terms: {}
      eta: 3.0
      dpace_smoothing: 0.5
      decay_gamma: null
      top_k: 10
      share: 0.85
      rate: 1.0
      cooldown: 0.35
    e2e_tv:
      terms:
        e2e_tv: 1.0
      weighting: dpace
      own_terms: {}
      eta: 3.0
      dpace_smoothing: 0.5
      decay_gamma: null
      top_k: 10
      share: 0.15
      rate: 0.35
      cooldown: 1.0
train:
  steps: 6
  epochs: 3.0
  batch_size: 4
  anchors: 20
  learning_rate: 0.002
  warmup: 0.04
  rate_schedule: stages
  head_coverage: 0.995
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.0
  clip: 1.0
  row_tokens: 2048
  row_blocks: 512
  init_from: null
  copy_target_layers: true
  narrow_correction: true
  checkpoint_every: 3
  keep_checkpoints: 2
  max_skipped_in_a_row: 5
  activation_checkpointing: false
  compile: false
cache:
  budget_gb: 10.0
  dir: null
eval:
  path: null
  prompts: 2
  every: 3
decode:
  max_new_tokens: 8
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  batch_size: 32
  confidence_threshold: 0.0
  json_schema: null
  regex: null
  ebnf: null
  mask_drafter: false
  every_turn: false
  baseline: true
  timed_prompts: 0
  concurrency:
  - 1
  - 8
regenerate:
  max_new_tokens: null
  batch_size: 64
  engines: null
export:
  draft_vocabulary: null
  push_to: null
  private: true
  license: null
plan:
  gpus: null
  gpu: null
  serve_with: sglang
cluster:
  address: null
  device: cpu
  dtype: null
  trainers: 1
  capturers: 1
  threads: 1
  share_gpu: null
  evaluator_gpus: 0
  trainer_resource: null
  capturer_resource: null
  window: 1
  store_gb: null
  wait_seconds: 20.0
  timeout: 1800.0
  max_restarts: 3
wandb:
  mode: disabled
  project: blockdraft
  entity: null
  name: null
  group: null
  tags: null
report:
  prompts: true
bench:
  shape: auto
  parts:
  - head
  - attention
  - step
  repeats: 3
  baseline: true
  tokens: null
  anchors: null

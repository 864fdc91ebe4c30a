seed: 0
output_dir: null
draft: null
checkpoint: null

target:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: transformers
  trust_remote_code: false
  tensor_parallel: 1
  options: {}

drafter:
  kind: null
  layers: null
  proposals: null
  taps: null
  mask_token_id: null
  layer_types: null
  sliding_window: null
  is_causal: null
  intermediate_size: null
  num_attention_heads: null
  num_key_value_heads: null
  head_dim: null
  rms_norm_eps: null
  max_position_embeddings: null
  rope_parameters: null

data:
  path: null
  weights: null
  config: null
  split: train
  limit: null
  encoding: utf-8
  columns: {messages: null, prompt: null, response: null}
  template_options: {}
  max_length: 2048
  max_skipped: 0.25
  cache_dir: null
  workers: null

train:
  steps: null
  epochs: 3
  batch_size: 4
  anchors: 16
  learning_rate: 1.0e-3
  warmup: 0.04
  betas: [0.9, 0.95]
  weight_decay: 0.0
  clip: 1.0
  row_tokens: 2048
  row_blocks: 512
  init_from: null
  copy_target_layers: true
  checkpoint_every: 500
  keep_checkpoints: 2
  max_skipped_in_a_row: 5
  activation_checkpointing: false
  compile: false

cache:
  budget_gb: 0
  dir: null

eval:
  path: null
  prompts: 32
  every: 1000

decode:
  max_new_tokens: 128
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  batch_size: 32
  confidence_threshold: 0.0
  json_schema: null
  regex: null
  ebnf: null
  mask_drafter: false
  baseline: true
  timed_prompts: 2

cluster:
  address: null
  device: auto
  dtype: null
  trainers: 1
  capturers: 1
  threads: null
  share_gpu: null
  evaluator_gpus: 0
  trainer_resource: null
  capturer_resource: null
  window: null
  store_gb: null
  wait_seconds: 20
  timeout: 1800
  max_restarts: 3

wandb:
  mode: offline
  project: blockdraft
  entity: null
  name: null

bench:
  shape: auto
  parts: [head, attention, step]
  repeats: 3
  baseline: true
  tokens: null
  anchors: null

# @package _global_
# Written by blockdraft plan.
target:
  path: /tmp/release2/target
drafter:
  kind: dfly
  layers: 1
  proposals: 3
  intermediate_size: 32
data:
  path: /tmp/release2/prompts.jsonl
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
  anchors: 20
  learning_rate: 0.002
  checkpoint_every: 3
cache:
  budget_gb: 10.0
eval:
  prompts: 2
  every: 3
decode:
  max_new_tokens: 8
  timed_prompts: 0
  concurrency:
  - 1
  - 8
regenerate:
  max_new_tokens: null
  batch_size: 64
cluster:
  device: cpu
  threads: 1
  window: 1
wandb:
  mode: disabled

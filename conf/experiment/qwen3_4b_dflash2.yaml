# @package _global_
# Not yet run by us. The window is our own choice.
defaults:
  - shared/published
  - override /target: qwen3_4b
  - override /drafter: dflash2
  - override /cluster: node8
  - _self_

drafter: {sliding_window: 2048, is_causal: false}

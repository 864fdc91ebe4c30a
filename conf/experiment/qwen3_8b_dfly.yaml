# @package _global_
# Not yet run by us.
defaults:
  - shared/published
  - override /target: qwen3_8b
  - override /drafter: dfly
  - override /cluster: node8

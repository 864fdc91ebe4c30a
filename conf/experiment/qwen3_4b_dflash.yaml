# @package _global_
# Not yet run by us.
defaults:
  - shared/published
  - override /target: qwen3_4b
  - override /drafter: dflash
  - override /cluster: node8

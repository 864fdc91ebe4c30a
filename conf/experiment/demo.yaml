# @package _global_
output_dir: outputs/demo
train: {steps: 360}
cache: {budget_gb: 2}
decode: {max_new_tokens: 96}

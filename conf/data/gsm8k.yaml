# Questions for `regenerate`. GSM8K: Cobbe et al., 2021, MIT licence.
path: openai/gsm8k
config: main
split: train

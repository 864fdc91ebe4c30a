# @package _global_
output_dir: outputs/demo
target: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter: {layers: 2, proposals: 3, intermediate_size: 256}  # in a short run, two thin layers beat a full one
data: {path: demo-corpus, limit: 220}  # on a CPU, capturing a sample costs as much as training on it four times
train: {quick_start: true, learning_rate: 1.5e-3, epochs: 7, anchors: 20}
cache: {budget_gb: 1}  # later epochs skip the target
decode: {max_new_tokens: 96}
# The target and the trainer take turns, each with every core. On a small machine that beats sharing the cores out.
cluster: {window: 1}

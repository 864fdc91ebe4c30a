# @package _global_
# SmolLM2 on its own answers to GSM8K questions, on two cores. docs/results.md has the commands.
output_dir: outputs/gsm8k
target: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: outputs/gsm8k-answers/data.jsonl, limit: 1232}
drafter: {layers: 3, intermediate_size: 512}
train: {quick_start: true, steps: 2800, learning_rate: 1.0e-3, checkpoint_every: 400}
cache: {budget_gb: 5}
eval: {prompts: 0}
decode: {max_new_tokens: 160}
# bf16 is over twice as fast on a CPU with instructions for it. Any other gets fp32.
cluster: {dtype: auto, threads: 1}

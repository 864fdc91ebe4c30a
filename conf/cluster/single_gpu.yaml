# The target and the trainer share one GPU.
device: cuda
share_gpu: true
capturers: 1
trainers: 1
evaluator_gpus: 0

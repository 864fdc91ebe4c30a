# The target and the trainer share one GPU.
device: cuda
share_gpu: true

# One box of 8 GPUs. The run's summary says which side needs more.
device: cuda
capturers: 3
trainers: 4
evaluator_gpus: 1
share_gpu: false

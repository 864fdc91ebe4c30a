# One box of 8 GPUs. The run's summary says which side needs more.
device: cuda
capturers: 4
trainers: 4
share_gpu: false

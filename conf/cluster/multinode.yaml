# Two nodes of 8 GPUs; raise the counts for more. output_dir must be on storage that they share.
device: cuda
capturers: 8
trainers: 8
share_gpu: false

kind: dflash2
conv_kernel_size: null  # 2
conv_group_size: null  # 16
selector_rank: null  # 256
selector_top_k: null  # 16

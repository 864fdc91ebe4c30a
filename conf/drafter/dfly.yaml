kind: dfly
enable_hidden_correction: null  # true
hidden_correction_intermediate_size: null  # the hidden size

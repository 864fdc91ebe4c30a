kind: dspark
markov_rank: null  # 256
sample_from_anchor: null  # true
enable_confidence_head: null  # true
confidence_head_with_markov: null  # true

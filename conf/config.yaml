# Every key and its default come from jobs/config/schema.py. `blockdraft COMMAND --help` explains them.
defaults:
  - blockdraft_defaults
  - _self_
  - drafter: null
  - target: null
  - data: null
  - schedule: lk_then_e2e
  - cluster: null
  - experiment: null

# The groups. Every key and its default are in jobs/config/schema.py, and `blockdraft COMMAND --help` explains them.
defaults:
  - drafter: null
  - target: null
  - data: null
  - schedule: null
  - cluster: null
  - experiment: null

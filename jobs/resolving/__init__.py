"""From settings, a target, data and hardware to a job. `train` runs what is resolved here, and `plan` prices it."""

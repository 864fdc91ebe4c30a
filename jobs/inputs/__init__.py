"""From settings to the target, the data and the prompts that commands start with."""

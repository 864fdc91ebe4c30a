"""One entry for each command, and rooms for what the commands share."""

import blockdraft

blockdraft._use_own_packages()  # `python -m jobs.COMMAND` has put the user's folder first

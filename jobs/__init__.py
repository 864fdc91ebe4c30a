"""One entry for each command, and rooms for what the commands share."""

import sys

import blockdraft

blockdraft._use_own_packages()  # `python -m jobs.COMMAND` has put the user's folder first
if sys.argv[:1] == ["-m"]:  # as it is while Python looks for that command
    blockdraft._listen_for_signals()

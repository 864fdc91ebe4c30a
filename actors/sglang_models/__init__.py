"""Models that SGLang loads when SGLANG_EXTERNAL_MODEL_PACKAGE names this package."""

import blockdraft

blockdraft._use_own_packages()  # `python -m sglang.launch_server` has put the user's folder first

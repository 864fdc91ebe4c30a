"""Keep libraries from flooding the terminal or reporting home."""

import logging
import os
import sys

SWITCHES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # the driver reports each fault once, itself
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def quieten() -> None:
    """Set the switches that the user has not. Actors of a private cluster inherit them."""
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
    # `python -m jobs.COMMAND` has imported these already, and they read their switch only then.
    for module, name in (("transformers.utils.logging", "TRANSFORMERS"), ("huggingface_hub.utils.logging", "HF_HUB")):
        if module in sys.modules:
            library = sys.modules[module]
            library.set_verbosity(library.log_levels.get(os.environ[f"{name}_VERBOSITY"], logging.WARNING))

"""Start SGLang so that it neither kills the actor nor leaves files behind."""

import signal
import threading
from typing import Any

from tqdm import tqdm

from actors.engines.process import unlink_shared_memory
from actors.engines.watch import Watch
from actors.runtime.hardware import Hardware


def _raise_child_failure(signal_number: int, frame: object) -> None:
    """Answer the SIGQUIT that a failing process of the engine sends. SGLang would kill the actor, cause and all."""
    raise ChildProcessError("a process of the engine failed")


def launch(arguments: dict[str, Any], hardware: Hardware) -> tuple[Any, Watch, dict[str, Any]]:
    """Return the engine, its watch, and what it says of itself."""
    # SGLang makes this process's locks named files. One for progress bars would stay in /dev/shm after a kill.
    tqdm.set_lock(threading.RLock())
    import sglang

    engine = sglang.Engine(**arguments, custom_sigquit_handler=_raise_child_failure)
    facts = engine.get_server_info()  # its first request takes SIGQUIT over, so that must come before we take it back
    unlink_shared_memory()
    watch = Watch("SGLang", hardware)
    if threading.current_thread() is threading.main_thread():
        engine.loop.remove_signal_handler(signal.SIGQUIT)
        signal.signal(signal.SIGQUIT, watch.alarm)
    return engine, watch, facts

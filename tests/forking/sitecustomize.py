"""Let an engine fork its processes, which saves each of them the ten seconds of imports that its parent has done.

They are the same processes, with the same code. Python runs this file at its start if this folder is on PYTHONPATH.
It takes effect while the file that FORK_ENGINES names exists: see `spawned_engines` in tests/conftest.py.
"""

import gc
import importlib
import os
import signal
import sys
from multiprocessing.context import BaseContext

FORWARD = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
usual_context = BaseContext.get_context


def is_forking():
    return os.path.exists(os.environ.get("FORK_ENGINES", ""))


def get_context(self, method=None):
    return usual_context(self, "fork" if method == "spawn" and is_forking() else method)


def inspect_models_in_place():
    """A plugin for vLLM, which would start another Python to look at each model's class."""
    from vllm.model_executor.models import registry

    in_subprocess = registry._run_in_subprocess
    registry._run_in_subprocess = lambda function: function() if is_forking() else in_subprocess(function)


def begin_afresh():
    gc.freeze()  # the parent's objects are not ours to collect
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    if "ray" in sys.modules:  # once Ray's copy of this function has run, the package's own does nothing
        importlib.import_module("setproctitle").setproctitle = sys.modules["ray._raylet"].setproctitle
    if "sglang.srt.plugins" in sys.modules:
        forget_sglangs_plugins()


def forget_sglangs_plugins():
    """The capture hook and the package of models depend on the environment, which differs between engines."""
    from sglang.srt import plugins
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins.hook_registry import HookRegistry

    for _ in HookRegistry._hooks[FORWARD]:
        ModelRunner.forward = ModelRunner.forward.__wrapped__
    HookRegistry._hooks.clear()
    HookRegistry._patched.discard(FORWARD)
    plugins._plugins_loaded = False
    sys.modules.pop("sglang.srt.models.registry", None)


if "FORK_ENGINES" in os.environ:
    BaseContext.get_context = get_context
    os.register_at_fork(after_in_child=begin_afresh)

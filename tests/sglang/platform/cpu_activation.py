"""Lets unedited SGLang run on a plain CPU, for tests. No CPU build of its kernels is published."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


class Absent(type):
    """A name from a package that is not installed. It can be imported and subclassed, but not called."""

    def __getattr__(cls, name):
        return absent(cls.__name__, name)

    def __call__(cls, *arguments, **options):
        raise RuntimeError(f"{cls.__name__} is not installed, and text models should not need it")


def absent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(f"{owner}.{name}", (), {})


def hollow_module(name):
    module = ModuleType(name)
    module.__getattr__ = lambda attribute: absent(name, attribute)
    return module


class HollowTorchvision:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return ModuleSpec(name, cls, is_package=True) if name.partition(".")[0] == "torchvision" else None

    @staticmethod
    def create_module(spec):
        return hollow_module(spec.name)

    @staticmethod
    def exec_module(module):
        """There is nothing to run."""


def activate():
    if torch.cuda.is_available():
        return None
    if importlib.util.find_spec("torchvision") is None:
        from transformers.utils import is_torchvision_available

        is_torchvision_available()  # Transformers remembers this answer, which is still the true one
        sys.meta_path.append(HollowTorchvision)
        runs_torchvision_on_import = "sglang.srt.multimodal.exact_gpu_image_preprocess"
        sys.modules[runs_torchvision_on_import] = hollow_module(runs_torchvision_on_import)
    return "cpu_platform:PlainCpu"

"""Lower graphs with Inductor, and compile kernels with Triton, for a card that is not there. It uses private APIs."""

import importlib
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)


@dataclass(frozen=True)
class Card:
    name: str
    architecture: int
    processors: int
    shared_memory: int  # the most that one block may ask for, from the CUDA programming guide

    def compile(self, source, **options):
        return triton.compile(source, GPUTarget("cuda", self.architecture, 32), options)


A100 = Card("A100", 80, 108, 163 * 1024)
L40S = Card("L40S", 89, 142, 99 * 1024)
H100 = Card("H100", 90, 132, 227 * 1024)
CARDS = [A100, L40S, H100]


@contextmanager
def pretending(card):
    """Answer the questions that Inductor asks of the driver."""
    capability = divmod(card.architecture, 10)
    shared = {
        "major": capability[0],
        "multi_processor_count": card.processors,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 2048,
        "warp_size": 32,
    }
    properties = SimpleNamespace(
        **shared,
        minor=capability[1],
        name=card.name,
        gcnArchName="",
        total_memory=48 << 30,
        L2_cache_size=40 << 20,
        max_threads_per_block=1024,
        shared_memory_per_block_optin=card.shared_memory,
    )
    hints = DeviceProperties(type="cuda", index=0, cc=card.architecture, **shared)
    driver = mock.MagicMock()
    driver.get_current_target.return_value = GPUTarget("cuda", card.architecture, 32)
    driver.get_current_device.return_value = 0
    with ExitStack() as patches:
        for name, answer in (
            ("torch.cuda.get_device_capability", capability),
            ("torch.cuda.get_device_properties", properties),
            ("torch.cuda.current_device", 0),
            ("torch._inductor.scheduler.has_triton", True),
        ):
            patches.enter_context(mock.patch(name, lambda *_, answer=answer: answer))
        patches.enter_context(mock.patch.object(DeviceProperties, "create", lambda device: hints))
        patches.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        yield


@contextmanager
def lowering(graph, fake_mode=None):
    """Yield Inductor's lowering of an AOTAutograd graph with every tensor moved to CUDA, and that graph's inputs."""
    fake_mode = fake_mode or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def on_cuda(value):
        if not isinstance(value, torch.Tensor):
            return value
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return FakeTensor(fake_mode, meta, CUDA)

    graph = deepcopy(graph)
    for module in graph.modules():
        for node in module.graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = tree_map(on_cuda, node.meta["val"])
            if "device" in node.kwargs:
                node.update_kwarg("device", CUDA)
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(fake_mode):
        lowered = GraphLowering(graph, example_inputs=inputs, shape_env=fake_mode.shape_env)
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            yield lowered, inputs


class _Chosen(BaseException):
    """Ends a lowering once the kernel is known. Inductor would wrap an ordinary exception."""


def compile_flex_kernel(graph, card):
    """Compile the kernel that Inductor picks for the flex attention in this graph."""
    from torch._inductor.codecache import PyCodeCache

    def choose(name, choices, *arguments, **options):
        assert len(choices) == 1  # so the pick does not depend on timing
        raise _Chosen(choices[0].bmreq)

    flex = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    with pretending(card), mock.patch.object(flex, "autotune_select_algorithm", choose):
        try:
            with lowering(graph) as (lowered, inputs):
                lowered.run(*inputs)
        except _Chosen as chosen:
            request = chosen.args[0]
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        kernel = getattr(module, request.kernel_name)
        meta = kernel.triton_meta
        config = kernel.configs[0]
        source = triton.compiler.ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        return card.compile(source, num_warps=config.num_warps, num_stages=config.num_stages)

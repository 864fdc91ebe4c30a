"""Run a micro-batch on the meta device, where it takes the GPU's path, and record what it does."""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.attention import flex
from pipeline.blocks import MicroBatch
from pipeline.drafters.derive import derive_config
from pipeline.drafters.registry import drafter_types
from pipeline.losses import kernels
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny

aten = torch.ops.aten
META = torch.device("meta")
QWEN3_8B = {
    "depth": 36,
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.addmm_)
GATHERS = (aten.index, aten.embedding, aten._embedding_bag_forward_only)  # they read only the rows that they return
PROMPT_TOKENS = 200
PLAIN = (torch.Tensor, torch.nn.Parameter)  # and not the compiler's fakes
known_results = {}
active = []  # the trace that is recording, for the stand-ins below


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def layout_of(value):
    if isinstance(value, list | tuple):
        return tuple(map(layout_of, value))
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


def call_on_shapes(operation, arguments, options, inputs):
    """Remember the layout of each new tensor. Most meta kernels are slow Python, and layers and chunks repeat them."""
    if not inputs or not all(type(tensor) in PLAIN and tensor.is_meta for tensor in inputs):
        return operation(*arguments, **options)
    call = (operation, layout_of(arguments), layout_of(list(options.items())))
    if call in known_results:
        shape, stride, dtype = known_results[call]
        return torch.empty_strided(shape, stride, dtype=dtype, device=META)
    result = operation(*arguments, **options)
    if (
        isinstance(result, torch.Tensor)
        and result.is_meta
        and not any(torch._C._is_alias_of(result, x) for x in inputs)
    ):
        known_results[call] = layout_of(result)
    return result


class Trace(TorchDispatchMode):
    def __init__(self, device=META):
        super().__init__()
        self._device = device
        self.product_flops = 0
        self.traffic = Counter()  # bytes read and written outside products, by operation
        self.graphs = []  # each call of a compiled graph, with the layouts of its inputs
        self.inside_graph = False
        self.peak_bytes = 0
        self._storages = {}
        self._live_bytes = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or compiled parts would run eagerly while this records

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        inputs = tensors_in(*arguments, *options.values())
        self._check_devices(operation, inputs, options)
        result = call_on_shapes(operation, arguments, options, inputs)
        outputs = [tensor for tensor in tensors_in(result) if tensor.device == self._device]
        if outputs and operation.overloadpacket in PRODUCTS:
            self._count_product(*tensors_in(arguments)[-2:])
        elif outputs and not self.inside_graph:
            self._count_traffic(operation, inputs, outputs)
        self._count_memory(inputs, outputs)
        return result

    def _check_devices(self, operation, inputs, options):
        on_device = any(tensor.is_meta for tensor in inputs)
        on_host = any(tensor.is_cpu and tensor.dim() for tensor in inputs)
        if on_device and on_host:
            raise AssertionError(f"{operation} mixes devices")
        by_mask = operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        if by_mask:
            waits = any(tensor.dtype == torch.bool for tensor in inputs[1:])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is aten._to_copy.default and options.get("device") not in (None, inputs[0].device):
            # A copy to the device waits too, unless it is asked not to.
            waits = on_device or not options.get("non_blocking")
            on_device = True
        if on_device and waits:
            raise AssertionError(f"{operation} makes the host wait for the device")

    def _count_product(self, left, right):
        self.product_flops += 2 * left.numel() * right.shape[-1]
        sides = sorted([*left.shape[-2:], right.shape[-1]])
        # With two short sides, a GPU has either no tiles to fill or no tiles to share out.
        if left.is_meta and left.dim() == 2 and sides[1] < 16:
            raise AssertionError(f"the product of {tuple(left.shape)} and {tuple(right.shape)} is degenerate")

    def _count_traffic(self, operation, inputs, outputs):
        if operation.is_view or operation is aten._unsafe_view.default or "empty" in operation.name():
            return
        if operation.overloadpacket in GATHERS:
            inputs = outputs[:1]
        elif operation.overloadpacket is aten.index_put_:
            inputs = outputs = inputs[-1:]
        elif operation.overloadpacket in (aten.new_zeros, aten.zeros_like):
            inputs = []
        self.traffic[operation.name()] += sum(tensor.nbytes for tensor in inputs + outputs)

    def _count_memory(self, inputs, outputs):
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in given and storage._cdata not in self._storages:
                self._storages[storage._cdata] = storage.nbytes()
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _free(self, address):
        self._live_bytes -= self._storages.pop(address)


class FlexKernel(torch.autograd.Function):
    """Allocates and keeps what the flex kernels do. test_compile.py has the kernels themselves."""

    @staticmethod
    def forward(ctx, query, key, value):
        output = torch.empty_like(query)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3])


class CudaNorm(torch.autograd.Function):
    """Moves the bytes that CUDA's fused RMSNorm does. Other devices get a chain of fp32 operations."""

    @staticmethod
    def forward(ctx, x, weight):
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient.contiguous() + x, weight.clone()


def norm(module, x):
    if torch.compiler.is_compiling():
        return torch.nn.functional.rms_norm(x, module.normalized_shape, module.weight, module.eps)
    return CudaNorm.apply(x, module.weight)


class HeadKernel:
    """Takes the launch of a Triton kernel that passes over each row of logits so many times."""

    def __init__(self, passes):
        self._passes = passes

    def __getitem__(self, grid):
        def launch(*tensors, **sizes):
            assert all(tensor.is_meta and tensor.is_contiguous() for tensor in tensors)
            for trace in active:
                trace.traffic["the head's kernels"] += self._passes * tensors[0].nbytes

        return launch


def run_graph(graph, example_inputs):
    """Stand in for Inductor: run the graph's operations one by one, and note the call."""

    def call(inputs):
        for trace in active:
            layouts = [(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in inputs]
            trace.graphs.append((graph, layouts))
            trace.inside_graph = True
        outputs = torch.fx.Interpreter(graph).boxed_run(inputs)
        for trace in active:
            trace.inside_graph = False
        return outputs

    call._boxed_call = True
    return call


@contextmanager
def meta_as_gpu(dynamic=True):
    backend = aot_autograd(
        fw_compiler=run_graph, decompositions=select_decomp_table(), partition_fn=min_cut_rematerialization_partition
    )
    compile_with = partial(torch.compile, backend=backend, dynamic=dynamic)
    stand_ins = [
        (torch, "compile", lambda function, **options: compile_with(function)),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (torch.nn.RMSNorm, "forward", norm),
        (flex, "compiled_flex", lambda: lambda *inputs, **options: FlexKernel.apply(*inputs)),
        (kernels, "normaliser_kernel", HeadKernel(1)),
        (kernels, "statistics_kernel", HeadKernel(3)),
        (kernels, "gradient_kernel", HeadKernel(3)),
    ]
    torch.compiler.reset()
    with ExitStack() as patches:
        for owner, name, stand_in in stand_ins:
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def recipe_model(settings):
    """Build the recipe's drafter for Qwen3-8B, as a trainer does. Call it under `meta_as_gpu`."""
    options = settings.drafter.given()
    config = derive_config(options.pop("kind"), replace(tiny.spec(), **QWEN3_8B), **options)
    return meta_model(config, settings)


def meta_model(config, settings, frequent_tokens=None):
    with META:
        drafter = drafter_types()[type(config)](config)
    drafter.to(torch.bfloat16).tune(settings.train.activation_checkpointing, settings.train.compile)
    shared = [torch.empty(config.vocab_size, config.hidden_size, dtype=torch.bfloat16, device=META) for _ in range(2)]
    return MicroBatchLoss(drafter, Vocabulary(*shared), frequent_tokens=frequent_tokens)


def micro_batch(lengths, settings):
    return batch_of(lengths, settings.train.anchors)


def batch_of(lengths, most_anchors, prompt=PROMPT_TOKENS):
    random = np.random.default_rng(0)
    samples = []
    for length in lengths:
        anchors = np.sort(random.permutation(np.arange(prompt, length - 1))[:most_anchors])
        supervised = np.arange(length) >= prompt
        samples.append(MicroBatch.of_sample(random.integers(0, 1000, length), supervised, anchors, 7))
    return MicroBatch.join(samples)


def fullest_micro_batch(settings):
    length = settings.data.max_length
    return micro_batch([length] * (settings.train.row_tokens // length), settings)


def largest_micro_batches(train, longest):
    """One that is packed up to both caps, and the longest sample where that passes one."""
    samples = max(-(-train.row_tokens // longest), -(-train.row_blocks // train.anchors))
    batches = [batch_of([train.row_tokens // samples] * samples, train.row_blocks // samples, prompt=0)]
    if longest > train.row_tokens or train.anchors > train.row_blocks:
        batches.append(batch_of([longest], train.anchors))
    return batches


def trace_step(model, batch, objective, whole_head=True):
    """Trace forward and backward, after any pass that compiles. A fault raises AssertionError."""
    config = model.drafter.config
    weight = model.drafter.fc.weight
    totals = objective.denominators(batch.valid_counts, config.proposals)

    def step():
        features = weight.new_empty(len(batch.input_ids), len(config.taps), config.hidden_size)
        final_hidden = weight.new_empty(len(features), config.hidden_size)
        loss, _ = model(batch, features, final_hidden, objective, totals, whole_head)
        loss.backward()

    reached = set()

    def release(parameter):
        """DeepSpeed adds each gradient to its fp32 sum at once, and frees it."""
        reached.add(parameter)
        parameter.grad = None

    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.enter_context(parameter.register_post_accumulate_grad_hook(release))
        trace = Trace(weight.device)
        if model.drafter.layers[0]._compiled_call_impl:
            with Trace(weight.device):  # the first pass compiles
                step()
        active.append(trace)
        stack.callback(active.clear)
        with trace:
            step()
    assert len(reached) == len(list(model.parameters()))
    return trace

"""What users do before and after a call, for every entry of the interface."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from interface import CALLS, PATTERN_BUILDERS, over
from operands import assert_near, parts
from table_case import Case
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_gradops as tg


def held(case):
    """The tensors that the caller holds. Asking for a `Pattern`'s would change how it is run."""
    return parts([v for v in case.arguments.values() if not isinstance(v, tg.Pattern)])


def assert_equal(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def assert_right(actual, expected):
    assert_near(actual, expected, 1e-11, floor=1e-13)


def use(case):
    """A whole step, whose results the caller keeps."""
    return case.step() if case.entry.formula else case.entry(case.arguments)


@over(CALLS + PATTERN_BUILDERS)
def test_views_of_the_arguments_stay_views(entry, device):
    case = Case(entry, device)
    tensors = held(case)
    before = [tensor.clone() for tensor in tensors]
    views = [torch.from_dlpack(tensor) for tensor in tensors]
    kept = use(case)
    if device.type == "cpu":
        views += [torch.from_numpy(tensor.numpy()) for tensor in tensors]
        kept = kept, use(case)
    # The arguments are read after the backward pass.
    for seen in (tensors, views[: len(tensors)]):
        assert_equal(seen, before)
    for tensor in tensors:
        tensor.add_(1)
    assert_equal(views, tensors * (len(views) // len(tensors)))


@over(CALLS, lambda entry: not entry.is_view)
def test_views_of_the_results_outlast_the_backward_pass(entry, device):
    case = Case(entry, device)
    leaves = case.leaves()
    results = case.run(leaves)
    before = [part.clone() for part in parts(results)]
    views = [torch.from_dlpack(part) for part in parts(results)]
    case.gradients(case.loss(results), leaves)
    assert_equal(views, before)
    assert_equal(parts(results), before)


@over(CALLS, lambda entry: entry.form != "strided" and not entry.is_view)
def test_a_view_may_change_the_indices_before_the_backward_pass(entry, device):
    if entry.name == "torch.sparse.mm":
        pytest.skip("PyTorch's backward pass reads the matrix that it was given")
    case = Case(entry, device)
    expected, leaves = case.expected(), case.leaves()
    loss = case.loss(case.run(leaves))
    for tensor in held(case):
        if not tensor.is_floating_point():
            torch.from_dlpack(tensor).zero_()
    assert_right(case.gradients(loss, leaves), expected[-len(leaves) :])


@over(CALLS)
def test_threads_read_the_arguments_during_calls(entry, device):
    case = Case(entry, device)
    expected, tensors = case.expected(), held(case)
    before = [tensor.clone() for tensor in tensors]

    def work(number):
        if number % 2:
            # Many of PyTorch's operators ask for a writable address, though they only read.
            assert all(tensor.data_ptr() for tensor in tensors)
            return assert_equal(tensors, before)
        return assert_right(case.step(), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(6)))


@over(CALLS)
def test_a_side_stream_reads_arguments_that_are_then_freed(entry, cuda):
    case, side = Case(entry, cuda), torch.cuda.Stream()
    case.step()
    tensors = held(case)
    before = [tensor.clone() for tensor in tensors]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(5_000_000)
        seen = [tensor.clone() for tensor in tensors]
    [tensor.record_stream(side) for tensor in tensors]
    del case, tensors
    litter = [torch.full_like(tensor, 77) for tensor in before * 8]
    torch.cuda.synchronize()
    assert_equal(seen, before)
    assert litter


@over(CALLS)
def test_a_call_on_a_side_stream(entry, cuda):
    case, side = Case(entry, cuda), torch.cuda.Stream()
    expected = case.expected()
    assert_right(case.step(), expected)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert_right(case.step(), expected)


@pytest.mark.parametrize("captured", ["before", "after"])
@over(CALLS + PATTERN_BUILDERS)
def test_graph_capture_of_code_that_reads_the_arguments(entry, cuda, captured):
    case, graph = Case(entry, cuda), torch.cuda.CUDAGraph()
    tensors = held(case)
    kept = [use(case)] if captured == "after" else []
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        seen = [tensor.clone() for tensor in tensors]
        graph.capture_end()
    kept.append(use(case))
    for tensor in tensors:
        tensor.add_(1)
    graph.replay()
    assert_equal(seen, tensors)


def save_products(context, op, *arguments, **options):
    return op in (torch.ops.aten.mm.default, torch.ops.aten.native_dropout.default)


SAVING = {
    "checkpoint": {},
    "selective": {"context_fn": partial(create_selective_checkpoint_contexts, save_products)},
}


@pytest.mark.parametrize("way", [*SAVING, "save_on_cpu"])
@over(CALLS)
def test_checkpoints(entry, device, way):
    case = Case(entry, device)

    def run(leaves):
        if way in SAVING:
            return checkpoint(case.run, leaves, use_reentrant=False, **SAVING[way])
        with torch.autograd.graph.save_on_cpu():
            return case.run(leaves)

    assert_right(case.step(run), case.expected())


@contextlib.contextmanager
def spoiling(position, saved):
    """Lists what is saved, and gives the backward pass other numbers for one of those tensors."""

    def pack(tensor):
        saved.append(tensor.detach())
        return len(saved) - 1

    def unpack(at):
        tensor = saved[at]
        if at != position:
            return tensor
        tensor = tensor.clone()
        parts(tensor)[0].mul_(-1.5).add_(torch.rand_like(parts(tensor)[0]))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


@over(CALLS, lambda entry: not entry.is_patched)
def test_every_saved_tensor_is_read_by_a_wanted_gradient(entry, device):
    case = Case(entry, device)

    def gradient(name, position, saved):
        leaves = case.leaves([name])
        with spoiling(position, saved):
            results = case.run(leaves)
        loss = case.loss(results)
        return parts(case.gradients(loss, leaves)) if loss.requires_grad else []

    def is_spare(tensor):
        """Which of a row's numbers are read depends on which results get a gradient, and a head
        that has its gradients already keeps its operands for second derivatives."""
        if not (entry.scores_rows or entry.variant == "capped"):
            return False
        is_operand = any(tensor.is_set_to(case.arguments[name]) for name in case.operands)
        return tensor.numel() == case.draw.shape[0] or (is_operand and "linear" in entry.name)

    for name in case.operands:
        right = gradient(name, None, saved := [])
        for position, tensor in enumerate(saved):
            # A pattern is saved with a single value, and a shape as a single element.
            is_large = (
                tensor.is_floating_point() and parts(tensor)[0].untyped_storage().nbytes() > 8
            )
            if is_large and not is_spare(tensor):
                spoiled = gradient(name, position, [])
                assert not all(map(torch.equal, spoiled, right)), (name, position, tensor.shape)

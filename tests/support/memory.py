"""Counts the memory that PyTorch's allocators hand out, on either device."""

import gc
from itertools import accumulate

import torch


def peak_and_kept(call, device):
    """The most bytes that `call` holds, and those that its result keeps alive."""
    # Collecting earlier garbage during the call would hide some of its memory.
    gc.disable()
    try:
        # Autograd's own thread may hold tensors for a moment after it has answered.
        with torch.autograd.set_multithreading_enabled(False):
            return _counted(call, device)
    finally:
        gc.enable()


def _counted(call, device):
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = call()
        stats = torch.cuda.memory_stats()
        return tuple(stats[f"requested_bytes.all.{key}"] - before for key in ("peak", "current"))
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = call()  # noqa: F841  (it must outlive the count)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = [0, *accumulate(event.nbytes() for event in events)]
    return max(levels), levels[-1]

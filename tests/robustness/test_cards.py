"""Cards that have less than this one: shared memory, clusters, or any code in this build."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check_dense, ops, randn, threshold

import torch_gradops as tg
from torch_gradops._library import stands_in_on

LONG_SLICES = [(3, 300_001), (2, 2**20), (2, 8192, 64), (2, 16_385, 67)]
LARGE_BOXES = [(3, n, inner) for n in (100, 220, 255, 440, 511, 4097) for inner in (31, 64, 67, 95)]


def test_the_card_is_asked(cuda):
    card, properties = ops._card(cuda.index), torch.cuda.get_device_properties(cuda)
    assert 75 <= card["built_for"] <= properties.major * 10 + properties.minor
    assert card["l2_bytes"] == properties.L2_cache_size
    assert 64 << 10 <= card["shared_bytes"] <= 99 << 10
    if card["built_for"] < 90:
        assert card["cluster_blocks"] == 1
    elif "MIG" in properties.name:
        assert card["cluster_blocks"] > 1  # a slice may have too few multiprocessors for 8
    else:
        assert card["cluster_blocks"] >= 8
        assert card["cluster_blocks"] == 16 or properties.major != 9


@pytest.mark.parametrize("blocks", [8, 12, 32])
def test_any_limit_on_clusters(cuda, dtype, blocks):
    with threshold("most_cluster_blocks", blocks):
        for shape in LONG_SLICES:
            check_dense(randn(shape, cuda, dtype, mean=0.5), 1)


def test_the_shared_memory_of_turing(cuda_without_clusters, dtype):
    with threshold("most_shared_kb", 64):
        for shape in LARGE_BOXES:
            check_dense(randn(shape, cuda_without_clusters, dtype, mean=0.5), 1)


def test_only_served_devices_are_taken_over(device):
    assert ops._stands_in_on(torch.empty(0, device=device).device)
    assert not ops._stands_in_on(torch.device("meta"))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_converted_layer_without_kernels_runs_pygs_code(pyg, monkeypatch, compiled):
    layer, x, edges = pyg.nn.TransformerConv(4, 4), torch.randn(9, 4), torch.randint(9, (2, 30))
    expected = layer(x, edges)
    tg.convert(layer)
    monkeypatch.setattr("torch_gradops.conversion.pyg.inputs.stands_in_on", lambda device: False)
    torch.compiler.reset()
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    with torch.profiler.profile() as profile:
        assert torch.equal(run(x, edges), expected)
    torch.compiler.reset()
    assert not any(event.name.startswith("gradops::") for event in profile.events())


@pytest.mark.parametrize("strict", [False, True])
def test_asking_for_the_card_is_not_exported(pyg, device, strict):
    layer = tg.convert(pyg.nn.TransformerConv(4, 4)).to(device)
    inputs = torch.randn(9, 4, device=device), torch.randint(9, (2, 30), device=device)
    stands_in_on.cache_clear()
    program = torch.export.export(layer, inputs, strict=strict)
    assert "gradops" in str(program.graph) and "stands_in_on" not in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), layer(*inputs))


@pytest.mark.filterwarnings("ignore:torch_gradops has no code")
def test_a_gpu_without_code_is_left_to_stock(pyg):
    if not torch.cuda.is_available() or ops._card(0)["built_for"]:
        pytest.skip("needs a GPU, and a build that has no code for it")
    layer = pyg.nn.GATConv(4, 4).cuda()
    x, edges = torch.randn(9, 4).cuda(), torch.randint(9, (2, 30)).cuda()

    def gradient():
        out = F.normalize(layer(x, edges)).softmax(1)
        loss = F.cross_entropy(out, edges[0, :9] % 4) + out.logsumexp(0).sum()
        return torch.autograd.grad(loss, layer.lin.weight)

    expected = gradient()
    tg.convert(layer)
    with tg.patch():
        torch.testing.assert_close(gradient(), expected)
    with pytest.raises(RuntimeError, match="no code for the GPU|built for the CPU only"):
        tg.softmax(x, 0)

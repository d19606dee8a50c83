"""DTensors in uneven shards, on two gloo processes on loopback."""

import pickle

import calls
import numpy as np
import oracle
import pytest
import ranks
import torch.multiprocessing
from cases import each
from ranks import SHAPE


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(ranks.main, (folder,), nprocs=2)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(2)]


@pytest.fixture(params=calls.LAYOUTS)
def found(request, by_rank):
    return by_rank[0][request.param]


@each(calls.REDUCING)
def test_values_gradients_and_placements(found, name):
    calls.check_value(name, SHAPE, found[name]["value"])
    calls.check_gradients(name, SHAPE, found[name]["gradients"])
    assert found[name]["keeps_placements"]


@each(calls.REDUCING)
def test_only_a_few_numbers_a_row_travel(found, name):
    for operator, size in found[name]["forward"] + found[name]["backward"]:
        # Class weights, and their gradient, are the one thing with a value for each class.
        of_class_weights = "options" in name and size <= SHAPE[1] + 1
        assert size <= 2 * SHAPE[0] or of_class_weights, operator


@pytest.mark.parametrize(
    ("layout", "name", "counts"),
    [
        ("batch", "softmax", (0, 0)),
        ("batch", "label_loss", (2, 0)),
        ("classes", "softmax", (4, 2)),
        ("classes", "label_loss", (5, 1)),
    ],
)
def test_the_number_of_collectives(by_rank, layout, name, counts):
    found = by_rank[0][layout][name]
    assert (len(found["forward"]), len(found["backward"])) == counts


@each(calls.GATHERING)
def test_cuts_and_draws_equal_the_whole_arrays(found, name):
    calls.check_unsplit(name, SHAPE, found[name])


@pytest.mark.parametrize("layout", calls.LAYOUTS)
@pytest.mark.parametrize("seed", ["fresh", "numpy", "torch"])
def test_ranks_with_different_generators_agree_on_a_fresh_draw(by_rank, layout, seed):
    assert np.array_equal(*(found[layout][seed] for found in by_rank))


@each(calls.LINEAR)
@pytest.mark.pinned
@pytest.mark.parametrize("layout", calls.LAYOUTS)
def test_a_linear_head_gathers_neither_its_weight_nor_its_logits(by_rank, layout, name):
    results, travelled = by_rank[0][layout]["linear"][name]
    calls.check_linear(name, SHAPE, *results)
    if layout == "batch":  # Each head's gradient is reduced once, whatever the number of chunks.
        sizes = [size for _, size in travelled]
        assert sizes.count(calls.WEIGHT.size) == (2 if name == "kl" else 1)
    else:  # At most one number for each token of a chunk.
        assert all(size <= 3 for operator, size in travelled if "gather" in operator)


def test_the_advice_for_a_head_under_fsdp_averages_the_gradient(by_rank):
    found = by_rank[0]["fsdp"]
    if found is None:
        pytest.skip("gloo cannot average in PyTorch 2.7")
    assert "inside the forward" in found["message"]
    assert "full_tensor(grad_placements=[Partial('avg')] *" in found["message"]
    (right,) = oracle.grad(
        lambda w: oracle.cross_entropy(oracle.head(calls.HIDDEN[:6], w), np.arange(6)), calls.WEIGHT
    )
    assert len(found["gradients"]) == 3
    for gradient in found["gradients"]:
        np.testing.assert_allclose(gradient, right, atol=1e-6)


def test_a_bad_label_spoils_its_row_and_stops_no_rank(found):
    assert np.array_equal(np.isnan(found["bad_label"]), np.arange(SHAPE[0]) % 2 == 0)


def test_kernels_serve_whole_rows(by_rank):
    assert by_rank[0]["batch"]["path"].startswith("cpu-")
    assert by_rank[0]["classes"]["path"] == "definitions"

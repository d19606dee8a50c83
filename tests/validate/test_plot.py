import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.special
from matplotlib import pyplot

from logitkit import plot

PLOTS = [plot.probabilities, plot.temperatures, plot.filtered]


@pytest.fixture(autouse=True)
def no_window():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def texts(artists):
    return [artist.get_text() for artist in artists]


def heights(ax):
    return [[bar.get_height() for bar in bars] for bars in ax.containers]


def on_torch(x):
    import torch  # the session `extras` has neither framework

    return torch.tensor([x], dtype=torch.bfloat16, requires_grad=True)


def on_jax(x):
    import jax.numpy as jnp

    return jnp.array(x, jnp.bfloat16)


@pytest.mark.parametrize("make", [list, np.float16, on_torch, on_jax])
def test_probabilities_of_any_array(make):
    ax = plot.probabilities(make([1.0, 2.0, 0.5]), ["cat", "dog", "fox"])
    assert texts(ax.get_xticklabels()) == ["cat", "dog", "fox"]
    assert texts(ax.texts) == ["23.1%", "62.9%", "14.0%"]
    np.testing.assert_allclose(heights(ax), [[0.23122390, 0.62853172, 0.14024438]], rtol=1e-7)


def test_temperatures_stand_side_by_side():
    ax = plot.temperatures([2.0, 1.0, 0.1], temperatures=[0.5, 2])
    want = [[0.86377712, 0.11689952, 0.01932336], [0.50168776, 0.30428901, 0.19402324]]
    np.testing.assert_allclose(heights(ax), want, rtol=1e-6)
    assert texts(ax.get_legend().get_texts()) == ["T = 0.5", "T = 2"]
    cold, hot = (bars[0] for bars in ax.containers)
    assert cold.get_x() + cold.get_width() == pytest.approx(hot.get_x())


def test_a_long_row_shows_its_top_entries_and_one_bar_for_the_rest():
    x = np.random.default_rng(0).normal(size=50_000) * 3
    order = np.argsort(-x)
    p = scipy.special.softmax(x)[order]
    ax = plot.probabilities(x, top=4)
    assert texts(ax.get_xticklabels()) == [*map(str, order[:4]), "49,996 others"]
    np.testing.assert_allclose(heights(ax), [[*p[:4], p[4:].sum()]])
    kept, cut = heights(plot.filtered(x, top_k=100, top=4))
    np.testing.assert_allclose(kept, [*p[:4], p[4:100].sum()])
    np.testing.assert_allclose(cut, [0, 0, 0, 0, p[100:].sum()])


def test_filtered_ranks_and_counts():
    ax = plot.filtered([2.0, 2.5, 0.1, -1.0], list("abcd"), top_p=0.9)
    assert texts(ax.get_xticklabels()) == list("bacd")
    assert texts(ax.get_legend().get_texts()) == ["kept: 2 of 4, 93.0%", "cut: 2 of 4, 7.0%"]
    assert ax.get_ylim()[1] > 0.7  # room for the percentage and the legend


@pytest.mark.parametrize("draw", PLOTS)
def test_labels_are_drawn_as_typed_on_the_given_axes(draw):
    _, (other, ax) = pyplot.subplots(ncols=2)
    assert draw([4, 3, 2, 1], ["$x$", "_id", r"$\nonsense{$", "\n"], ax=ax) is ax
    ax.figure.canvas.draw()  # mathtext would refuse the third label
    assert texts(ax.get_xticklabels()) == ["$x$", "_id", r"$\nonsense{$", r"\n"]
    assert not other.has_data()


@pytest.mark.parametrize("draw", PLOTS)
@pytest.mark.parametrize(
    ("logits", "options", "words"),
    [
        (np.zeros((2, 3)), {}, r"shape \(2, 3\)"),
        ([], {}, r"shape \(0,\)"),
        ([0, np.nan], {}, r"logits\[1\] is NaN"),
        ([0, 1], {"labels": ["a"]}, "labels has 1"),
        ([0, 1], {"labels": {"a": 0, "b": 1}}, "labels has no key 0"),
        ([0, 1], {"top": 0}, "top is 0"),
    ],
)
def test_bad_input_draws_nothing(draw, logits, options, words):
    with pytest.raises(ValueError, match=words):
        draw(logits, **options)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["cat", "dog", "fox"], index=[2, 0, 1]),
        pd.Index(["cat", "dog", "fox"]),
        np.array(["cat", "dog", "fox"]),
        {2: "fox", 0: "cat", 1: "dog"},
    ],
)
def test_labels_land_on_their_bars(labels):
    ax = plot.filtered(pd.Series([1.0, 3.0, 2.0], index=[1, 2, 0]), labels)
    assert texts(ax.get_xticklabels()) == ["dog", "fox", "cat"]


def test_spaces_can_be_seen():
    ax = plot.probabilities(np.zeros(6), [" the", "the", "the ", "  ", "", "a b"])
    ax.figure.canvas.draw()  # it would warn of a missing glyph
    assert texts(ax.get_xticklabels()) == ["␣the", "the", "the␣", "␣␣", '""', "a b"]


def assert_readable(ax):
    ax.figure.draw_without_rendering()
    legend = [ax.get_legend()] if ax.get_legend() else []
    boxes = [artist.get_window_extent() for artist in [*ax.texts, *legend]]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    for box in (artist.get_window_extent() for artist in legend):
        assert not any(box.overlaps(bar.get_window_extent()) for bar in ax.patches)
    assert min(ax.get_position().size) > 0.45


@pytest.mark.parametrize("draw", PLOTS)
def test_long_names_leave_room_for_the_bars(draw):
    names = [f"$x$ great white shark, {'man-eater, ' * 5 * i}number {i}" for i in range(5)]
    ax = draw([5, 4, 3, 2, 1], names)
    assert_readable(ax)
    ticks = ax.get_yticklabels()
    assert texts(ticks)[1].replace("-\n", "-").replace("\n", " ") == names[1]
    assert [text[-1] for text in texts(ticks)] == list("01234")
    boxes = [tick.get_window_extent() for tick in ticks]
    assert all(upper.y0 > lower.y1 for upper, lower in itertools.pairwise(boxes))


@pytest.mark.parametrize("count", [6, 12])
def test_many_temperatures_do_not_overlap(count):
    ax = plot.temperatures(np.arange(50) / 2, temperatures=np.geomspace(0.02, 50, count))
    assert_readable(ax)
    assert min(text.get_fontsize() for text in ax.texts) > 7
    assert len({bars[0].get_facecolor() for bars in ax.containers}) == count


def test_reliability_draws_the_bins():
    logits = np.log([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.5, 0.5]])
    ax = plot.reliability(logits.T * 2, [0, 1, 1, -100], axis=0, temperature=2, bins=4)
    np.testing.assert_allclose(heights(ax), [[1, 0.5], [-0.3, 0.35]])
    assert [bar.get_x() for bar in ax.containers[0]] == [0.5, 0.75]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), [1 / 3, 2 / 3])
    assert ax.get_legend().get_title().get_text() == "ECE 33.3%, 3 rows"
    assert_readable(ax)


def test_reliability_takes_axes_and_draws_nothing_of_bad_input():
    with pytest.raises(ValueError, match="targets is 2"):
        plot.reliability([[0, 1]], [2])
    assert not pyplot.get_fignums()
    _, ax = pyplot.subplots()
    assert plot.reliability([[0, 1]], [1], ax=ax) is ax


def test_reliability_has_no_colour_that_its_legend_lacks():
    ax = plot.reliability([0.6, 0.6, 0.2], [1, 1, 255], ignore_index=255, probabilities=True)
    (accuracy,), (gap,) = ax.containers
    assert (accuracy.get_height(), gap.get_height()) == pytest.approx((1, -0.4))
    assert gap.get_facecolor()[3] == 0

"""Flex attention as far as a CPU can check it. `make gpu-check` runs its real kernels."""

import formulas
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st

from isograd import Example, LanguageModel
from isograd.models.attention import flex
from isograd.models.attention.flex import FlexAttention
from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.sequences.layout import Layout

CPU = torch.device("cpu")


def layout_of(shapes):
    random = np.random.default_rng(0)
    prompts = random.integers(99, size=(2, 400))
    return Layout.of(
        [np.concatenate([prompts[which, :shared], random.integers(99, size=own)]) for which, shared, own in shapes]
    )


def blocks_listed(layout, window):
    """(partial, full), read back from the BlockMask."""
    mask = FlexAttention(layout, CPU)._block_mask(window)

    def dense(counts, indices):
        blocks = np.zeros(indices.shape[2:], bool)
        for row, (count, columns) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            blocks[row, columns[:count].numpy()] = True
        return blocks

    return dense(mask.kv_num_blocks, mask.kv_indices), dense(mask.full_kv_num_blocks, mask.full_kv_indices)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 400), st.integers(1, 500)), min_size=1, max_size=5),
    st.none() | st.integers(1, 600),
)
def test_the_block_mask_lists_the_blocks_that_are_seen(shapes, window):
    layout = layout_of(shapes)
    partial, full = blocks_listed(layout, window)
    seen = np.eye(len(full) * 128, dtype=bool)
    for rows in layout.rows:
        back = np.subtract.outer(np.arange(len(rows)), np.arange(len(rows)))
        seen[np.ix_(rows, rows)] |= (back >= 0) & (back < (window or len(rows)))
    blocks = seen.reshape(len(full), 128, -1, 128)

    assert np.array_equal(full, blocks.all((1, 3)))
    needed = blocks.any((1, 3)) & ~full
    assert not (needed & ~partial).any()
    # Only the block in which a branch leaves a shared prefix may list more, and only under a window.
    forks = {start // 128 for start in layout.branches[:-1] if window and layout.positions[start]}
    assert set(np.nonzero(partial & ~needed)[0]) <= forks


def test_blocks_outside_a_window_are_skipped():
    partial, full = blocks_listed(Layout.of([np.arange(32_768)]), window=1024)
    assert (partial | full).sum() == sum(min(block + 1, 1024 // 128 + 1) for block in range(256))


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo makes of our calls. They compute nothing, since a CPU has no kernel for their gradient."""
    made = []

    def backend(graph, _):
        made.append(graph)

        def run(*inputs):
            query, key, value = (
                x for x in inputs if isinstance(x, torch.Tensor) and x.ndim == 4 and x.is_floating_point()
            )
            return (query + key.sum() + value.sum(),)

        return run

    compiled = flex.compile_flex_attention(backend)
    monkeypatch.setattr(flex, "_kernel", lambda _: compiled)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    yield made
    torch._dynamo.reset()


@pytest.mark.slow
def test_a_model_needs_two_graphs_whatever_the_lengths(graphs):
    # A window in every other layer, a soft cap, and a first layer whose key needs no gradient.
    stock = tiny.model("gemma2", head_dim=256, sliding_window=200, max_position_embeddings=2048)
    model = LanguageModel(tiny.with_lora(stock, ["q_proj", "v_proj"]), dtype=torch.bfloat16)
    model._flex = True
    for rows in (256, 1, 90, 128, 129, 512, 700, 1025):  # some equal the heads' width, or their number in blocks
        examples = [Example.from_completion(np.arange(rows) % 90, [0])]
        for with_gradient in (True, False):
            with torch.set_grad_enabled(with_gradient):
                assert model(examples).hidden.requires_grad == with_gradient
    assert len(graphs) == 2
    for graph in graphs:
        assert [node.target for node in graph.graph.nodes].count(torch.ops.higher_order.flex_attention) == 1


def attend_with_heads(heads):
    x = torch.zeros(1, heads, 5, 16)
    return FlexAttention(Layout.of([np.arange(5)]), CPU)(x, x, x, AttentionParams(0.3, None, None))


@pytest.mark.slow
def test_the_limit_on_graphs_is_our_own_and_passing_it_is_an_error(graphs, monkeypatch):
    monkeypatch.setattr(flex, "_MAX_GRAPHS", 2)
    with torch._dynamo.config.patch(recompile_limit=1):
        attend_with_heads(2), attend_with_heads(3)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        attend_with_heads(4)


def test_flex_attention_never_runs_uncompiled(graphs):
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="compile is switched off"):
        attend_with_heads(2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "params",
    [
        AttentionParams(0.3, None, None),
        AttentionParams(0.3, 50, 2.0),
        AttentionParams(0.3, 200, None, chunked=True, sinks=torch.tensor([-1.0, 0, 2, 5]).view(4, 1, 1)),
    ],
)
def test_flex_attention_forward(params):
    layout = layout_of([(0, 300, 20), (0, 300, 140), (0, 100, 3), (1, 0, 70)])
    inputs = [
        torch.randn(1, heads, len(layout.ends), 16, generator=torch.Generator().manual_seed(seed))
        for seed, heads in enumerate((4, 2, 2))
    ]
    assert (
        formulas.distance(FlexAttention(layout, CPU)(*inputs, params), TreeAttention(layout, CPU)(*inputs, params))
        < 1e-5
    )

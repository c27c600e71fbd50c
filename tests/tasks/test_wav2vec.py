import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_near, batch_for, gradients, make_task
from w2v.data.batch import collate
from w2v.data.utterance import Accept, Utterance
from w2v.training.step import to_host

layers = st.lists(
    st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 5)), min_size=1, max_size=3
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    encoder=layers,
    kernels=st.lists(st.integers(1, 6), min_size=1, max_size=2),
    steps=st.integers(1, 5),
    skips=st.booleans(),
    lengths=st.lists(st.integers(0, 700), max_size=4),
)
def test_any_geometry_on_any_lengths(encoder, kernels, steps, skips, lengths):
    task = make_task(
        conv_feature_layers=[list(layer) for layer in encoder],
        conv_aggregator_layers=[[4, kernel, 1] for kernel in kernels],
        prediction_steps=steps,
        skip_connections_feat=skips,
    )
    batch = batch_for(task, lengths)
    loss = task(batch, 1)
    verdicts = [task.admit(Utterance("", ""), samples) for samples in lengths]
    assert loss.count == sum(v.terms for v in verdicts if isinstance(v, Accept))
    assert all(g.isfinite().all() for g in [loss.sum, *gradients(task, loss.sum)])
    together = task.model(batch.waveforms, lengths)
    for row, samples in enumerate(lengths):
        frames = samples
        for _, kernel, stride in encoder:
            frames = max(0, (frames - kernel) // stride + 1)
        assert together.lengths[row] == frames == task.model.geometry.frames(samples)
        alone = task.model(batch.waveforms[row : row + 1, :samples])
        assert_near(together.c[row, :frames], alone.c[0, :frames], 1e-3)
        assert not together.c[row, frames:].any()


def test_the_published_geometry_needs_945_samples():
    task = make_task()
    assert "needs 945" in task.admit(Utterance("", ""), 944).reason
    assert task.admit(Utterance("", ""), 945) == Accept(terms=1)


def candidates_of(lengths, **settings):
    task = make_task(settings)
    batch = batch_for(task, lengths)
    features = task.model(batch.waveforms, batch.lengths)
    return task.candidates(batch, features), features.frames.mask(features.z.shape[1])[..., 0]


@pytest.mark.parametrize("distance", [None, 1, 4])
def test_own_negatives_cover_exactly_the_other_real_frames_in_reach(distance):
    candidates, real = candidates_of([3000, 945, 2000], num_negatives=400, sample_distance=distance)
    width = real.shape[1]
    for row, frame in real.nonzero().tolist():
        others = [t for t in range(real[row].sum()) if 0 < abs(t - frame) <= (distance or width)]
        assert candidates[row, frame, 0] == row * width + frame
        assert set(candidates[row, frame, 1:].tolist()) == {row * width + t for t in others}


def test_cross_negatives_cover_exactly_the_batchs_other_real_frames():
    candidates, real = candidates_of(
        [0, 2000, 100, 945, 1500], num_negatives=0, cross_sample_negatives=600
    )
    everything = set(real.flatten().nonzero()[:, 0].tolist())
    for positive, *negatives in candidates[real].tolist():
        assert set(negatives) == everything - {positive}


@pytest.mark.parametrize(
    ("settings", "odds", "chance"),
    [({}, 0.1, 0.4395), ({"balanced_classes": True}, 1, 2 / 11), ({"loss": "infonce"}, 1, 0.3145)],
)
def test_a_model_that_ignores_the_audio_scores_the_logged_chance(settings, odds, chance):
    task = make_task(settings)
    task.scores = lambda _, c: torch.full((*c.shape[:2], 12, 11), math.log(odds))
    values = task.summarise(to_host(task.evaluate(batch_for(task, [4000, 3000]))))
    assert values["loss"] == pytest.approx(values["chance"], rel=1e-5)
    assert values["chance"] == pytest.approx(chance, abs=1e-4)
    assert values["loss_fairseq"] == pytest.approx(11 * values["loss"])
    assert values["accuracy"] == 0  # a tie is not a win


def test_code_use_counts_real_frames_only():
    task = make_task(vq_type="kmeans", vq_vars=6).eval()
    batch = batch_for(task, [6000, 945])
    out = task.model(batch.waveforms, batch.lengths)
    codes = torch.cat([out.codes[0], out.codes[1, :4]])
    uses = np.stack([np.bincount(group, minlength=6) for group in codes.T])
    sums = to_host(task.evaluate(batch))
    np.testing.assert_equal(sums["code_uses"], uses)
    assert task.summarise(sums)["codes_used"] == (uses > 0).mean()


def test_gumbel_temperature_decays_to_its_floor():
    quantizer = make_task(vq_type="gumbel", vq_temp=[2, 0.5, 0.5]).model.quantizer
    assert [float(quantizer.temperature(update)) for update in range(1, 5)] == [2, 1, 0.5, 0.5]


def test_recomputation_gives_the_same_gradients_with_dropout():
    results = []
    for recompute in (False, True):
        task = make_task(dropout=0.2)
        task.model.encoder.recompute = task.model.aggregator.recompute = recompute
        results.append(gradients(task, task(batch_for(task, [4000, 2000]), 1).sum))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_compiled_step_has_no_graph_break_and_few_graphs():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    task = make_task({"cross_sample_negatives": 2}, vq_type="gumbel", vq_vars=6)
    compiled = torch.compile(task, backend=count, fullgraph=True, dynamic=True)
    rng = np.random.default_rng(0)
    for update in range(1, 26):
        lengths = rng.integers(945, 9000, size=rng.integers(1, 6)).tolist()
        batch = collate(batch_for(task, lengths).examples, standard_up_to=9000)
        results = []
        for forward in (compiled, task):
            torch.manual_seed(update)
            results.append(forward(batch, update).sum)
        assert_near(*results, 1e-2)
    assert 1 <= len(graphs) <= 2  # one for single utterances, and one for the rest

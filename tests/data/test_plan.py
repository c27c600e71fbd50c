from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_task, shared
from w2v.data.index import CorpusIndex
from w2v.data.plan import Plan, permuted
from w2v.data.scan import scan
from w2v.data.selection import Limits, check_enough_left, rejections, select
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import W2VError

TASK = make_task()


def index_of(lengths, corpus=None):
    rows = [Utterance(str(i), f"{i}.wav", "ab" * i) for i in range(len(lengths))]
    index = CorpusIndex.of(rows, lengths, [16000] * len(rows), [True] * len(rows))
    index.corpus[:] = corpus or 0
    return index


def epoch(plan, number=1):
    first = (number - 1) * plan.updates_per_epoch + 1
    return [plan.pieces(update) for update in range(first, first + plan.updates_per_epoch)]


def draws(plan, number=1):
    return Counter(int(piece.utterance.id) for batch in epoch(plan, number) for piece in batch)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(945, 60_000), min_size=1, max_size=40),
    batch=st.integers(500, 100_000),
    ranks=st.integers(1, 5),
)
def test_an_epoch_covers_the_corpus_within_budget_on_any_number_of_ranks(lengths, batch, ranks):
    plan = Plan(select(index_of(lengths), TASK, Limits(16000)), batch, seed=1)
    assert draws(plan, 2) == {i: max(1, round(n / 16000)) for i, n in enumerate(lengths)}
    for update, pieces in enumerate(epoch(plan), 1):
        assert len(pieces) == 1 or 0 < sum(piece.crop for piece in pieces) <= batch
        shares = [piece for rank in range(ranks) for piece in plan.pieces(update, rank, ranks)]
        assert Counter(shares) == Counter(pieces)
        assert plan.terms(update) == sum(TASK.admit(None, piece.crop).terms for piece in pieces)


def test_the_plan_depends_on_seed_and_update_alone():
    selection = select(index_of(range(1000, 90_000, 500)), TASK, Limits(16000))
    plan, fresh, other = (Plan(selection, 64000, seed) for seed in (1, 1, 2))
    in_order = [plan.pieces(update) for update in range(1, 400)]
    assert [fresh.pieces(update) for update in (399, 7, 200)] == [
        in_order[i] for i in (398, 6, 199)
    ]

    def order(plan, number):
        return [piece.utterance.id for batch in epoch(plan, number) for piece in batch]

    assert order(plan, 2) != order(plan, 1) != order(other, 1)


def test_an_hour_counts_in_proportion_and_corpora_can_be_weighted():
    hour = Plan(select(index_of([3600 * 16000, 160_000]), TASK, Limits(160_000)), 10**6, 1)
    assert draws(hour) == {0: 360, 1: 1}
    selection = select(index_of([8000] * 40, [0] * 20 + [1] * 20), TASK, Limits(16000))
    plan = Plan(selection, 64000, 1, weights=[0.25, 2.5])
    assert Counter(i // 20 for i in draws(plan).elements()) == {0: 5, 1: 50}
    assert set().union(*(draws(plan, number) for number in range(1, 40))) == set(range(40))


def test_a_users_floor_can_only_be_higher_than_the_derived_one():
    index = index_of([944, 945, 8000, 40000])
    assert select(index, TASK, Limits(16000, min_seconds=0.0)).rows.tolist() == [1, 2, 3]
    limits = Limits(16000, min_seconds=0.1, max_seconds=2)
    narrowed = select(index, TASK, limits)
    assert narrowed.rows.tolist() == [2]
    kinds = [reason.split(":")[0] for _, reason in rejections(narrowed, TASK, limits)]
    assert kinds == ["too short", "outside the length range", "outside the length range"]
    check_enough_left("it", narrowed, TASK, limits, 0.0)  # the user's own range is no loss
    with pytest.raises(W2VError, match=r'Everything in it is rejected.*"too short", with 2 of 2'):
        check_enough_left(
            "it", select(index_of([1, 2]), TASK, Limits(16000)), TASK, Limits(16000), 1
        )


def test_audio_that_a_task_cannot_crop_is_read_whole():
    class Labelled:
        admits_by_length = False

        def admit(self, utterance, samples):
            return Accept(len(utterance.text), False) if utterance.text else Reject("no text: none")

    plan = Plan(select(index_of([50_000] * 3), Labelled(), Limits(16000)), 10**6, 1)
    assert sorted((p.utterance.id, p.crop) for p in plan.pieces(1)) == [("1", None), ("2", None)]
    assert plan.terms(1) == 2 + 4


def test_the_held_out_share_is_small_and_stays_put_as_the_corpus_grows():
    def held(size):
        train, valid = select(index_of([8000] * size), TASK, Limits(16000)).hold_out()
        assert sorted([*train.rows, *valid.rows]) == list(range(size))
        return set(valid.rows)

    assert [len(held(size)) for size in (3, 8, 1000)] == [0, 1, 10]
    assert len(held(1000) & held(1100)) >= 8


@pytest.mark.parametrize(("crop", "batch"), [(150_000, 1_500_000), (32_000, 256_000)])
def test_padding_on_librispeech_is_under_five_per_cent(crop, batch):
    index = scan(str(shared("data/librispeech/train-clean-5")))
    plan = Plan(select(index, TASK, Limits(crop)), batch, 1)
    sizes = [[piece.crop for piece in pieces] for pieces in epoch(plan)]
    padding = 1 - sum(map(sum, sizes)) / sum(max(size) * len(size) for size in sizes)
    assert padding == pytest.approx(plan.padding())
    assert padding < 0.05


@pytest.mark.parametrize("weights", [None, [0.5, 2.5]])
def test_a_computed_order_draws_what_a_stored_one_does(weights, monkeypatch):
    lengths = np.random.default_rng(0).integers(1000, 30000, 300).tolist()
    selection = select(index_of(lengths, [0] * 200 + [1] * 100), TASK, Limits(8000))
    stored = Plan(selection, 30000, 1, weights)
    monkeypatch.setattr("w2v.data.plan.MOST_SHUFFLED", 10)
    computed = Plan(selection, 30000, 1, weights)
    assert epoch(computed) == epoch(Plan(selection, 30000, 1, weights)) != epoch(stored)
    assert sorted(map(len, epoch(computed))) == sorted(map(len, epoch(stored)))
    assert draws(computed) == draws(stored) or weights
    for corpus in (range(200), range(200, 300)):
        assert sum(map(draws(computed).__getitem__, corpus)) == sum(
            map(draws(stored).__getitem__, corpus)
        )
    batches = [{frozenset(p.utterance.id for p in b) for b in epoch(computed, n)} for n in (1, 2)]
    assert len(batches[0] & batches[1]) < 0.1 * len(batches[0])


def test_a_computed_permutation_is_one_and_leaves_no_order():
    for size in (1, 2, 5, 64, 1000):
        places = [permuted(place, size, "key") for place in range(size)]
        assert sorted(places) == list(range(size))
    assert abs(np.corrcoef(places, range(1000))[0, 1]) < 0.1
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1


@pytest.mark.parametrize(("batch_seconds", "rows"), [(4, 2), (32_000, 5)])
def test_the_largest_batch_holds_no_more_than_the_corpus_gives(batch_seconds, rows):
    selection = select(index_of([16_000] * 10), TASK, Limits(16_000))
    assert len(Plan(selection, batch_seconds * 16_000, seed=1).largest_pieces(ranks=2)) == rows

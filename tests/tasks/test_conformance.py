"""Rules 1 to 4 of docs/contributing/architecture.md, on every backend, for each task in CASES."""

import itertools

import numpy as np
import pytest
import torch

from tests.helpers import TEXT, assert_near, batch_for, examples_for, gradients, make_task
from tests.tasks.classifiers import make_classifier
from w2v.data.batch import collate
from w2v.data.utterance import Accept, Utterance
from w2v.ops.backend import use_backend
from w2v.registry import TASKS
from w2v.testing import check_task

UNUSUAL = {"activation": "gelu", "skip_connections_feat": True, "project_features": "new"}
SPANS = {"name": "masked_contrastive", "span_size": 2, "num_negatives": 4, "channel_masks": 1}
SPANS |= {"channel_mask_size": 3}
PENALISED = SPANS | {"feature_penalty": 10.0}
PATCHES = SPANS | {"masking": "patch", "patch_size": 8}
LARGE = {"conv_norm": "layer", "conv_bias": True, "norm_first": True, "normalize": True}
BEST_RQ = {"name": "best_rq", "codebook_size": 16}
DINOSR = {"name": "dinosr", "target_blocks": 2, "codebook_size": 8, "mask_ms": 60.0}
SMALL_DINOSR = DINOSR | {"targets": "block", "restart_codes": True, "unmasked_weight": 0.5}
SMALL_DINOSR |= {"frequency_warp": 0.15}
DATA2VEC2 = {"name": "data2vec2", "target_blocks": 2, "masks": 3}
DATA2VEC2 |= {"decoder_width": 8, "decoder_groups": 2, "decoder_layers": 2}
HEAD = {"layers": [[8, 4], [8, 3]], "dropout": 0.0}
CTC = {"name": "ctc", "head": HEAD, "unfreeze_after": 0}
LFMMI = CTC | {"name": "lfmmi", "head": HEAD | {"bottleneck": 4, "frame_ms": 30, "norm": "channel"}}
CASES = {
    "wav2vec": lambda: make_task(),
    "wav2vec infonce": lambda: make_task({"loss": "infonce", "sample_distance": 3}),
    "wav2vec options": lambda: make_task({"balanced_classes": True}, **UNUSUAL),
    "wav2vec gru": lambda: make_task(aggregator="gru", gru_dim=8),
    "masked_contrastive conformer": lambda: make_task(PATCHES, "conformer", vq_type="none"),
    "masked_contrastive wav2vec2": lambda: make_task(PENALISED, "wav2vec2", vq_type="none"),
    "masked_contrastive large": lambda: make_task(SPANS, "wav2vec2", vq_type="none", **LARGE),
    "best_rq conformer": lambda: make_task(BEST_RQ, "conformer"),
    "best_rq cepstra": lambda: make_task(BEST_RQ | {"codebooks": 3, "cepstra": 6}, "convnet"),
    "hubert": lambda: make_task({"name": "hubert", "unmasked_weight": 0.5}, "hubert"),
    "dinosr": lambda: make_task(DINOSR, "data2vec"),
    "dinosr spidr": lambda: make_task(DINOSR | {"heads_read": "same"}, "wav2vec2", **LARGE),
    "dinosr small": lambda: make_task(SMALL_DINOSR | {"whiten_above": 0.002}, "convnet"),
    "data2vec2": lambda: make_task(DATA2VEC2, "data2vec2"),
    "ctc": lambda: make_task(CTC, "log_mel"),
    "ctc frozen": lambda: make_task(CTC | {"unfreeze_after": None, "log_mel": True}),
    "ctc consistency": lambda: make_task(CTC | {"consistency": 1.0}, "log_mel"),
    "ctc gated": lambda: make_task(CTC | {"head": HEAD | {"activation": "glu"}}, "wav2vec2"),
    "classify": lambda: make_classifier("wav2vec2", unfreeze_after=0),
    "classify spans": lambda: make_classifier("wav2vec", spans=3, head=HEAD),
    "lfmmi": lambda: make_task(LFMMI),
    "lfmmi biphone": lambda: make_task(
        LFMMI | {"units": "biphone", "biphone_min_count": 0.5, "log_mel": True}, "conformer"
    ),
}
# Their losses couple the utterances of a batch, so they are not sums over utterances.
COUPLED = {
    "wav2vec cross": lambda: make_task({"cross_sample_negatives": 3}),
    "wav2vec gumbel": lambda: make_task(vq_type="gumbel", vq_vars=6),
    "wav2vec kmeans": lambda: make_task(vq_type="kmeans", vq_vars=6),
    "masked_contrastive conformer gumbel": lambda: make_task(PATCHES, "conformer"),
    "masked_contrastive wav2vec2 gumbel": lambda: make_task(SPANS, "wav2vec2"),
}
EDGES = [0, 1, 464, 465, 624, 625, 944, 945, 1039, 1040, 1280, 1281, 1920, 1921, 2704]
every_task = pytest.mark.parametrize("build", (CASES | COUPLED).values(), ids=CASES | COUPLED)


def test_every_registered_task_has_a_case():
    assert {name.split()[0] for name in CASES} == {n for n, r in TASKS.items() if r.is_built_in}


@pytest.mark.parametrize("name", CASES | COUPLED)
def test_the_public_suite_passes(name):
    check_task((CASES | COUPLED)[name](), couples_utterances=name in COUPLED)


@every_task
def test_admission_is_exactly_having_a_loss_term(build):
    task = build()
    for samples in [*EDGES, 9000]:
        verdict = task.admit(Utterance("u", "u.wav", TEXT, label="0"), samples)
        count = task(batch_for(task, [samples]), 1).count
        assert count == (verdict.terms if isinstance(verdict, Accept) else 0)
        assert (count > 0) == isinstance(verdict, Accept)
    assert count > 0


@every_task
@pytest.mark.parametrize("backend", ["auto", "plain", "cuda"])
def test_every_batch_has_a_finite_loss_and_gradient(build, backend):
    task = build()
    for lengths in [[], *([n] for n in EDGES), EDGES, [*EDGES, 9000, 16000]]:
        with use_backend(backend):
            loss = task(batch_for(task, lengths), 1)
        assert loss.sum.isfinite()
        assert loss.count or loss.sum == 0
        assert all(gradient.isfinite().all() for gradient in gradients(task, loss.sum))


@pytest.mark.parametrize("build", CASES.values(), ids=CASES)
@pytest.mark.parametrize("backend", ["auto", "cuda"])
def test_a_batch_is_the_sum_of_its_utterances(build, backend):
    task = build()
    examples = examples_for(task, [9000, 945, 464, 2704, 5111])
    with use_backend(backend):
        together, alone = task(collate(examples), 1), [task(collate([e]), 1) for e in examples]
    total = sum(loss.sum for loss in alone)
    assert together.count == sum(loss.count for loss in alone)
    assert_near(together.sum, total, 1e-5)
    for ours, theirs in zip(gradients(task, together.sum), gradients(task, total), strict=True):
        # A gradient that is zero in theory, such as a key's bias, is rounding alone.
        assert_near(ours, theirs, 1e-3) if theirs.abs().max() > 1e-4 else assert_near(
            ours + 1, theirs + 1
        )


@every_task
def test_extra_padding_and_its_content_change_nothing(build):
    task = build().eval()
    examples = examples_for(task, [9001, 945, 2704] * 6)[:17]
    tight, loose = collate(examples), collate(examples, standard_up_to=20000)
    assert loose.waveforms.shape == (18, 9216)
    loose.waveforms.masked_fill_(~loose.lengths.mask(9216)[..., 0], torch.nan)
    assert_near(task(loose, 1).sum, task(tight, 1).sum, 1e-5)


@every_task
def test_preparing_depends_on_the_generator_alone(build):
    task = build()
    first, second = (examples_for(task, [5000])[0] for _ in range(2))
    other = task.prepare(first.utterance, first.audio, np.random.default_rng(99))
    np.testing.assert_equal(first.extras, second.extras)
    assert any((other.extras[name] != values).any() for name, values in first.extras.items())


@every_task
@pytest.mark.parametrize("backend", ["cuda", "plain"])
def test_a_step_reads_no_value_and_misplaces_no_tensor(build, backend, monkeypatch):
    task = build()
    batch = batch_for(task, [4000, 945, 0]).to("meta")
    # torch has no meta kernel for this op's gradient.
    monkeypatch.setattr(
        torch.nn.functional, "ctc_loss", lambda x, labels, *_: x.sum((0, 2)) + labels[0]
    )
    with use_backend(backend):
        loss = task.to("meta")(batch, 1)
    loss.sum.backward()
    results = [
        loss.sum,
        loss.count,
        *loss.metrics.values(),
        *(p.grad for p in task.parameters() if p.grad is not None),
    ]
    assert all(result.is_meta for result in results)


@every_task
def test_half_precision_stays_close_at_any_loudness(build):
    task = build().eval()
    for dtype, backend, loudness in itertools.product(
        [torch.float16, torch.bfloat16], ["auto", "cuda"], [1, 2.0**31]
    ):
        batch = batch_for(task, [4000, 945, 0])
        batch.waveforms *= loudness
        with use_backend(backend), torch.autocast("cpu", dtype):
            loss = task(batch, 1)
        assert loss.sum.dtype == torch.float32
        assert_near(loss.sum, task(batch, 1).sum, 0.05)
        assert all(g.isfinite().all() for g in gradients(task, loss.sum / loss.count))


def compiled_graphs(task):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    task.compile(backend=count, dynamic=True)
    return graphs


def random_batches(task, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        examples = examples_for(task, rng.integers(3000, 9000, size=rng.integers(2, 6)).tolist())
        yield collate(examples, standard_up_to=9000)


@pytest.mark.parametrize(
    ("name", "networks"),
    [
        ("masked_contrastive conformer gumbel", 1),
        ("masked_contrastive wav2vec2 gumbel", 1),
        ("best_rq cepstra", 1),
        ("hubert", 1),
        ("ctc frozen", 2),
        ("lfmmi", 2),
    ],
)
def test_compiling_keeps_the_loss_and_makes_one_graph_a_network(name, networks):
    task, eager = ((CASES | COUPLED)[name]().eval() for _ in range(2))
    eager.load_state_dict(task.state_dict())
    graphs = compiled_graphs(task)
    for update, batch in enumerate(random_batches(task, 12), 1):
        assert_near(task(batch, update).sum, eager(batch, update).sum, 1e-3)
    assert len(graphs) == networks


@pytest.mark.parametrize(
    ("settings", "encoder", "networks"),
    [
        (SPANS, "wav2vec2", 1),
        (BEST_RQ, "conformer", 1),
        (CTC, "convnet", 2),
        (CTC | {"lora_rank": 2}, "wav2vec2", 2),
    ],
    ids=["masked_contrastive", "best_rq", "ctc", "ctc lora"],
)
def test_all_blocks_and_draws_of_layerdrop_share_one_graph(settings, encoder, networks):
    task, eager = (make_task(settings | {"layerdrop": 0.4}, encoder, layers=6) for _ in range(2))
    for weight in task.parameters():  # new adapters are zero, which would hide a mix-up of blocks
        weight.detach().add_(0.2 * torch.randn_like(weight))
    eager.load_state_dict(task.state_dict())
    graphs = compiled_graphs(task)
    for update, batch in enumerate(random_batches(task, 12), 1):
        losses = []
        for each in (task, eager):
            torch.manual_seed(update)
            losses.append(each(batch, update).sum)
        assert_near(*losses, 1e-3)
    assert len(graphs) == networks


@pytest.mark.parametrize("encoder", ["wavlm", "data2vec", "data2vec2", "w2v_bert", "log_mel"])
def test_each_other_encoder_is_one_graph_for_all_shapes(encoder):
    task = make_task(CTC, encoder)
    graphs = compiled_graphs(task.model)
    for batch in random_batches(task, 12):
        assert task.model(batch.waveforms, batch.lengths).c.isfinite().all()
    assert len(graphs) == 1

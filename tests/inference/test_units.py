"""`w2v units`, and HuBERT on what it writes."""

import re
import shutil

import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import (
    assert_near,
    assert_same_run,
    checkpoint_of,
    make_task,
    rows_of,
    shared,
    smallest,
    speech,
    write_audio,
)
from w2v.data.augment import AugmentConfig, Augmenter
from w2v.data.batch import Example
from w2v.data.loader import read_piece
from w2v.data.plan import Piece
from w2v.data.scan import scan
from w2v.data.selection import Limits, select
from w2v.data.stores import units as store
from w2v.inference.kmeans import Codebook, kmeans, nearest
from w2v.inference.units import phone_measures

HUBERT = ["train", *smallest("convnet"), "task=hubert_short_spans", "loader.crop_seconds=1"]
HUBERT += ["trainer.max_updates=4", "optim.decay_updates=4"]


def labels_in(folder):
    (km,) = folder.glob("*.km")
    ids = km.with_suffix(".km.ids").read_text().splitlines()
    return dict(zip(ids, km.read_text().splitlines(), strict=True))


def test_each_corpus_gets_its_own_km_file_which_reads_back(w2v, corpus, spoken, tmp_path):
    data = f"data=[{corpus},{spoken}]"
    package.save(make_task({"name": "best_rq"}, "convnet").model, "model.pt")
    layer = "checkpoint=model.pt", "layer=z", "clusters=4"
    out = w2v("units", data, *layer, "out=units", "write_km=true")
    assert f"12 lines to units/{corpus.name}.km, at 25 labels a second" in out
    assert len((tmp_path / "units" / "list.km").read_text().splitlines()) == 27
    km = f"km=[units/{corpus.name}.km,units/list.km]"
    assert "fit 25 labels a second" in w2v("units", data, km, "out=back")


def test_kmeans_finds_separate_clusters():
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(12).repeat(50)
    x = 20 * torch.randn(12, 5, generator=generator)[truth]
    x += 0.1 * torch.randn(x.shape, generator=generator)
    clustered = nearest(x, kmeans(x, 12, generator))
    pairs = set(zip(truth.tolist(), clustered.tolist(), strict=True))
    assert len(pairs) == len(clustered.unique()) == 12


def test_the_best_of_many_starts_finds_clusters_that_one_start_misses():
    truth = torch.arange(16).repeat(30)
    corners = torch.cartesian_prod(*[torch.arange(4.0)] * 2)
    x = corners[truth] + 0.05 * torch.randn(480, 2, generator=torch.Generator().manual_seed(0))

    def successes(starts):
        fits = (kmeans(x, 16, torch.Generator().manual_seed(seed), starts) for seed in range(10))
        return sum(len(nearest(corners, centres).unique()) == 16 for centres in fits)

    assert successes(1) < successes(20) == 10


def test_a_further_pass_moves_each_centre_to_the_mean_of_all_its_frames(w2v, tmp_path):
    for number in range(25):
        write_audio(tmp_path / "audio" / f"{number}.wav", speech(8000, number))
    package.save(make_task({"name": "best_rq"}, "convnet").model, "model.pt")
    layer = "data=audio", "checkpoint=model.pt", "layer=z"
    w2v("extract", *layer, "out=features")
    frames = np.concatenate([np.load(path) for path in (tmp_path / "features").glob("*.npy")])
    fit = "clusters=3", "standardise=none", "fit_hours=1e-4", "fit_frames=60", "fit_starts=3"
    assert "from 11.0 seconds" in w2v("units", *layer, *fit, "fit_share=0.88", "out=most")
    for passes in (0, 1):
        w2v("units", *layer, *fit, "fit_share=1", f"fit_passes={passes}", f"out={passes}")
    before, after = (Codebook.read(tmp_path / name / store.CODEBOOK) for name in "01")
    labels = before.label(frames, torch.device("cpu"))
    assert_near(after.centres, np.stack([frames[labels == unit].mean(0) for unit in range(3)]))
    assert (after.centres - before.centres).abs().max() > 0.01
    assert "fit_share" in w2v.refuses("units", "data=audio", "out=more", "fit_share=10")


def test_phone_measures_by_hand():
    assert phone_measures(np.array([[5, 5, 0], [0, 0, 10]])) == pytest.approx(
        {"phone purity": 1, "cluster purity": 0.75, "PNMI": 1}
    )
    assert phone_measures(np.array([[3, 3], [1, 1]])) == pytest.approx(
        {"phone purity": 0.75, "cluster purity": 0.5, "PNMI": 0}
    )


def test_units_tell_tones_apart_and_say_so(w2v, tmp_path):
    lines = []
    for number in range(4):
        pitches = np.random.default_rng(number).permutation([300, 1200, 4000] * 2)
        tones = 0.3 * np.sin(2 * np.pi * pitches.repeat(8000) * np.arange(48_000) / 16_000)
        write_audio(tmp_path / "tones" / f"t{number}.wav", tones)
        lines += [f"t{number} 1 {place / 2} 0.5 p{hertz}\n" for place, hertz in enumerate(pitches)]
    (tmp_path / "tones.ctm").write_text("".join(lines))
    out = w2v("units", "data=tones", "out=units", "clusters=8", "alignments=tones.ctm")
    assert float(re.search(r"PNMI ([\d.]+)", out)[1]) > 0.85
    assert 2.5 < float(re.search(r"perplexity ([\d.]+)", out)[1]) <= 8

    for number in range(4):  # labels that were replaced count no more
        hum = 0.3 * np.sin(2 * np.pi * 300 * np.arange(48_000) / 16_000)
        write_audio(tmp_path / "tones" / f"t{number}.wav", hum)
    again = w2v("units", "data=tones", "out=units", "clusters=8")
    fresh = w2v("units", "data=tones", "out=fresh", "codebook=units")
    assert re.search("perplexity.*", again)[0] in fresh


@pytest.mark.parametrize("rate", [100, 50, 25])
def test_labels_line_up_with_every_crop_frame_rate_and_speed(w2v, tmp_path, rate):
    """Each label is its own frame's number, so it tells the time."""
    write_audio(tmp_path / "audio" / "a.wav", speech(64_000))
    (tmp_path / "a.km").write_text(" ".join(map(str, range(4 * rate - 1))) + "\n")
    w2v("units", "data=audio", "km=a.km", f"km_rate={rate}", "out=units")
    index = scan("audio")
    for encoder in ("wav2vec2", "convnet", "wav2vec"):
        task = make_task({"name": "hubert", "units": "units"}, encoder)
        geometry = task.model.geometry
        selection = select(index, task, Limits(24_000))
        augmenter = Augmenter(AugmentConfig(speeds=[0.8, 1, 1.2]), {}, selection)
        for seed in range(12):
            example = read_piece(
                task, Piece.of(index, 0, 24_000, (seed,)), geometry.stride, augmenter
            )
            start, speed = example.utterance.crop_start, example.utterance.speed
            labels = example.extras["labels"]
            frames = np.arange(geometry.frames(len(example.audio)))
            heard_at = (start + speed * geometry.centre(frames)) / 16_000
            inside = labels < 4 * rate - 2
            assert np.abs(0.0125 + labels / rate - heard_at)[inside].max() <= 0.5 / rate + 1e-9
            if (encoder, speed) == ("wav2vec2", 1):  # fairseq's rule
                assert labels.tolist() == ((frames + start // 320) * rate // 50).tolist()


def test_shards_a_resume_and_a_codebook_give_the_same_labels(w2v, corpus, tmp_path, monkeypatch):
    command = ["units", f"data={corpus}", "write_km=true"]
    w2v(*command, "clusters=6", "out=whole")
    expected = labels_in(tmp_path / "whole")
    assert [len(line.split()) for line in expected.values()] == [
        1 + (samples - 400) // 160 for samples in range(3000, 27000, 2000)
    ]
    assert "once all shards have ended" in w2v(
        *command, "clusters=6", "out=parts", "shard=1", "shards=2"
    )
    assert "run `w2v units` to its end" in w2v.refuses(*HUBERT, f"data={corpus}", "units=parts")
    w2v(*command, "clusters=6", "out=parts", "shard=0", "shards=2")
    assert labels_in(tmp_path / "parts") == expected

    monkeypatch.setattr(store, "_PART_SECONDS", 0)
    w2v(*command, "codebook=whole", "out=applied")
    for part in store.part_files(tmp_path / "applied")[5:]:  # as a kill leaves it
        part.unlink()
    assert "Labelled 7 utterances" in w2v(*command, "codebook=whole", "out=applied")
    assert labels_in(tmp_path / "applied") == expected
    assert "clusters was 6 and is now 7" in w2v.refuses(*command, "clusters=7", "out=whole")

    w2v(*command, f"km=whole/{corpus.name}.km", "out=converted")
    assert labels_in(tmp_path / "converted") == expected
    assert (tmp_path / "converted" / "dict.km.txt").read_text().split()[::2] == list("012345")


def test_a_sweep_shares_a_folder_only_among_shards(w2v, corpus, tmp_path):
    w2v("units", "-m", f"data={corpus}", "out=one", "clusters=4", "shard=0,1", "shards=2")
    assert len(store.Units("one").versions()) == 12
    w2v("units", "-m", f"data={corpus}", "out=two", "clusters=4,5")
    assert [store.Units(f"two/{job}").clusters for job in range(2)] == [4, 5]


def test_a_second_round_takes_two_more_commands(w2v, corpus, tmp_path):
    data = f"data={corpus}"
    w2v("units", data, "out=mfcc", "clusters=6")
    w2v(*HUBERT, data, "units=mfcc", "run_dir=first")
    layer = ["checkpoint=first", "layer=block.1"]
    w2v("units", data, *layer, "out=second", "clusters=5", "write_km=true")
    out = w2v(*HUBERT, data, "units=second", "run_dir=run", "init_from=first")
    assert "The head (embeddings, projection) is new and random" in out
    assert "has weights of other sizes or labels for it" in out
    assert 0 < rows_of(tmp_path / "run")[-1]["chance"] <= np.log2(5)
    again = "train", data, "init_from=first", "run_dir=on", "trainer.max_updates=2"
    assert "give units=FOLDER" in w2v.refuses(*again)
    assert "encoder and heads" in w2v(*again, "units=mfcc")
    assert checkpoint_of(tmp_path / "on")["config"]["task"]["mask_ms"] == 80

    w2v("extract", data, *layer, "out=features", "log_mel=true")
    w2v("units", data, "features=features", "codebook=second", "out=stored", "write_km=true")
    assert labels_in(tmp_path / "stored") == labels_in(tmp_path / "second")
    other = ["units", data, "out=other"]
    assert "fitted on other features" in w2v.refuses(*other, "codebook=second", "layer=block.0")
    np.save("centres.npy", np.eye(7))
    assert "7 values, and these features have 39" in w2v.refuses(*other, "codebook=centres.npy")


def test_a_run_resumes_on_its_own_units_wherever_they_lie(w2v, corpus, tmp_path):
    command = [*HUBERT, f"data={corpus}"]
    assert "Make them with `w2v units" in w2v.refuses(*command)
    w2v("units", f"data={corpus}", "out=units", "clusters=6")
    w2v("units", f"data={corpus}", "out=others", "clusters=6", "seed=2")
    w2v(*command, "units=units", "run_dir=whole")
    w2v(*command, "units=units", "run_dir=halves", "trainer.max_updates=2")
    assert "began with other units" in w2v.refuses(*command, "units=others", "run_dir=halves")
    assert "units: others" not in (tmp_path / "halves" / "config.yaml").read_text()
    shutil.move("units", "moved")
    w2v(*command, "units=moved", "run_dir=halves")
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    shutil.rmtree("moved")
    w2v("extract", "checkpoint=halves", f"data={corpus}", "out=features")


def test_labels_of_other_audio_are_refused_and_a_copy_keeps_its_own(w2v, tmp_path):
    for number in range(6):  # the same name and length in every folder
        write_audio(tmp_path / "audio" / str(number) / "a.wav", speech(24_000, number))
    w2v("units", "data=audio", "out=units", "clusters=6", "write_km=true")
    task = make_task({"name": "hubert", "units": "units"}, "log_mel")
    for name, line in labels_in(tmp_path / "units").items():
        copy = write_audio(tmp_path / "copy" / "a.mp3", sf.read(f"audio/{name}.wav")[0])
        labels = read_piece(task, Piece.of(scan(str(copy)), 0, None, (0,))).extras["labels"]
        assert labels[1:149].tolist() == list(map(int, line.split()))

    write_audio(tmp_path / "audio" / "3" / "a.wav", speech(24_000, 17))
    command = [*HUBERT, "data=audio", "units=units", "loader.max_rejected_share=1"]
    w2v(*command, "run_dir=run")
    rejected = (tmp_path / "run" / "rejected.tsv").read_text().splitlines()[1:]
    assert len(rejected) == 1 and "3/a.wav\tunits of other audio" in rejected[0]
    assert "Labelled 1 utterance in" in w2v("units", "data=audio", "out=units", "clusters=6")
    w2v(*command, "run_dir=mended")
    assert len((tmp_path / "mended" / "rejected.tsv").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("1 2 3\n", "1 line, but data= has 2 utterances"),
        ("1 " * 200 + "\n" + "2 " * 100 + "\n", "line 1 has 200 labels"),
        ("1 " * 100 + "\n" + "2 " * 199 + "-1\n", "line 2: '-1' is not a label"),
    ],
    ids=["too few", "swapped", "negative"],
)
def test_km_files_of_another_corpus_are_refused(w2v, tmp_path, text, problem):
    write_audio(tmp_path / "audio" / "a.wav", speech(16_000))
    write_audio(tmp_path / "audio" / "b.wav", speech(32_000))
    (tmp_path / "labels.km").write_text(text)
    assert problem in w2v.refuses("units", "data=audio", "km=labels.km", "out=units")


def test_bad_audio_is_rejected_by_name_and_the_rest_trains(w2v, corpus, tmp_path):
    shutil.copytree(corpus, "audio")
    (tmp_path / "audio" / "text.wav").write_text("no audio")
    write_audio(tmp_path / "audio" / "silent.wav", np.zeros(16_000))
    write_audio(tmp_path / "audio" / "tiny.wav", speech(100, 1))
    w2v("units", "data=audio", "out=units", "clusters=6", "max_rejected_share=1")
    table = (tmp_path / "units" / "rejected.tsv").read_text()
    assert sorted(re.findall(r"(\w+)\.wav\t", table)) == ["silent", "text"]
    w2v(*HUBERT, "data=audio", "units=units")
    assert "too few for 500 clusters" in w2v.refuses("units", "data=audio", "out=b", "clusters=500")


def test_a_sibilant_speaker_keeps_labels_at_a_higher_speed(w2v):
    chapter = shared("data/librispeech/train-clean-5/1737/146161")
    w2v("units", f"data={chapter}/1737-146161-0012.flac", "out=units", "clusters=4")
    task = make_task({"name": "hubert", "units": "units"}, "convnet")
    index = scan(f"{chapter}/1737-146161-0012.flac")
    augmenter = Augmenter(AugmentConfig(speeds=[1.15]), {}, select(index, task, Limits(128_000)))
    for seed in range(20):
        prepared = read_piece(task, Piece.of(index, 0, 128_000, (seed,)), 640, augmenter)
        assert isinstance(prepared, Example), prepared

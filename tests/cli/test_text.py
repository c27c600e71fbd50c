"""Normalisation, encodings and imported tokenizers, through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import w2v as package
from tests.helpers import FINETUNE, checkpoint_of, rows_of, speech, write_audio
from w2v.checkpoints.convert.hugging_face_export import tokenizer_files
from w2v.checkpoints.convert.hugging_face_import import ModelFolder, read_vocabulary
from w2v.checkpoints.native import Checkpoint
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.search import SearchOptions
from w2v.text.tokens import Tokens

both_tasks = pytest.mark.parametrize("task", ["ctc", "lfmmi"])
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
BUCKWALTER = [*SPECIAL, "/", *"AbtTHhSsr|'"]


def listed(*texts, encoding="utf-8"):
    rows = [
        f"{write_audio(Path(f'u{n}.wav'), speech(24000, n))}\t{text}\n"
        for n, text in enumerate(texts)
    ]
    Path("list.tsv").write_text("path\ttext\n" + "".join(rows), encoding)
    return "data=list.tsv"


def finetune(*arguments):
    return (
        "finetune",
        "valid=list.tsv",
        "allow_overlap=true",
        "run_dir=run",
        *FINETUNE,
        "trainer.max_updates=1",
        *arguments,
    )


def store_as_only_checkpoint(contents):
    for path in Path("run/checkpoints").glob("*.pt"):
        path.unlink()
    path = Path("run/checkpoints/update_00000001.pt")
    torch.save(contents, path)
    return path


def saved_tokenizer(folder, names, kind="Wav2Vec2CTCTokenizer", **settings):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    tokenizer = getattr(transformers, kind)(folder / "vocab.json", **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def saved_recogniser(folder, names, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "conv_dim": [8] * 7}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_conv_pos_embeddings": 16}
    config = transformers.Wav2Vec2Config(vocab_size=len(names), **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    saved_tokenizer(Path(folder), names, **settings)
    return f"checkpoint={folder}"


@both_tasks
def test_check_lists_the_tokens_and_warns_of_punctuation_and_digits(task, w2v):
    check = "check", listed("No, 42 no!", "On, on"), f"task={task}"
    out = w2v(*check, "normalise=case")
    assert "! , 2 4 n o" in out and "(normalise=case)" in out
    assert "2 punctuation marks, learnt and scored as letters are: ',' (2), '!' (1)" in out
    assert "WARNING: The tokens include 2 digits: '4' (1), '2' (1)" in out
    out = w2v(*check)
    assert "(normalise=all)" in out and "punctuation marks" not in out and "2 digits" in out
    assert "2 4 N O n o" in w2v(*check, "normalise=punctuation")
    assert "normalise=true is unknown" in w2v.refuses(*check, "normalise=true").lower()


def test_check_compares_a_checkpoints_vocabulary(w2v, recognisers, spoken):
    check = "check", f"checkpoint={recognisers('ctc')}"
    assert "It gains 1, which start untrained: w" in w2v(*check, listed("one two.", "six"))
    check += ("task.keep_head=false",)
    assert "has the same tokens" in w2v(*check, f"data={spoken}")
    out = w2v(*check, listed("one two.", "six"))
    assert "It lacks 1 token: w\n" in out and "It has 2 tokens that they lack: h r\n" in out


@pytest.mark.parametrize("task", ["ctc", "lfmmi"])
def test_a_run_and_its_recogniser_remember_the_normalisation(task, w2v):
    Path("lexicon.txt").write_text("CAFÉ c a f é\nNO n o\n", "cp1252")
    data = listed("No, café!", "“No”", encoding="cp1252"), "encoding=cp1252"
    arguments = finetune(*data, f"task={task}", "lexicon=lexicon.txt")
    assert "lexicon lacks" not in w2v(*arguments, "normalise=all")
    references = {sample["reference"] for sample in rows_of(Path("run"))[-1]["samples"]}
    assert references == {"no café", "no"}
    assert "Resuming" in w2v(*arguments, "trainer.max_updates=2")
    assert "began with normalise=all" in w2v.refuses(*arguments, "normalise=turkish")
    assert "(normalise=all)" in w2v("check", *data, "checkpoint=run")
    Path("lm.txt").write_text("Café, no.\n", "cp1252")
    out = w2v.shown(
        "transcribe", "checkpoint=run", *data, "lm=lm.txt", "lexicon=lexicon.txt", "workers=0"
    )
    assert "deletions in 9)" in out and "punctuation" not in out  # the characters of both


def test_scoring_with_and_without_punctuation(w2v, recognisers, spoken):
    Path("list.tsv").write_text(f"path\ttext\n{spoken.with_name('s03.wav')}\t“One, six”\n")
    transcribe = "transcribe", f"checkpoint={recognisers('ctc')}", "data=list.tsv", "workers=0"
    out = w2v.shown(*transcribe)
    assert "WER 0.00" in out and "\tONE SIX\n" in out
    assert "WER 100.00" in w2v.shown(*transcribe, "normalise=case")
    assert "set normalise=[turkish," in w2v.refuses(*transcribe, listed("İnce Irmak"))


def test_plain_text_as_a_language_model_leaves_other_words_possible(w2v, recognisers, spoken):
    Path("lm.txt").write_text("One, three.\nThree: one!\n")
    transcribe = "transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}", "lm=lm.txt"
    assert "s03\tONE SIX\n" in w2v(*transcribe, "lm_weight=0.5", "workers=0")
    assert "SIX" not in w2v(*transcribe, "unknown_score=null", "workers=0")


def test_a_token_files_case_is_kept_where_it_tells_letters_apart(w2v):
    Path("vocab.json").write_text(json.dumps({name: n for n, name in enumerate("|AbHhS")}))
    out = w2v(*finetune(listed("SbAH hb", "Hb"), "tokens=vocab.json"))
    assert "because they are tokens: 'AHS'" in out
    references = {sample["reference"] for sample in rows_of(Path("run"))[-1]["samples"]}
    assert references == {"SbAH hb", "Hb"}


def test_a_run_keeps_the_normalisation_and_spelling_that_it_stored(w2v):
    """The second release had no steps for tags and marks, and spelt a word letter by letter."""
    Path("tokens.txt").write_text("\n".join([*"|<>no", "no"]))
    arguments = finetune(listed("no <on>", "on"), "tokens=tokens.txt")
    w2v(*arguments, "normalise=[case,punctuation]")
    contents = checkpoint_of(Path("run"))
    contents["config"]["task"]["normalise"] = "all"
    contents["vocabulary"]["normalisation"] = {"steps": ["case", "punctuation"], "kept": ""}
    del contents["vocabulary"]["tokens"]["longest_first"], contents["private_file"]
    store_as_only_checkpoint(contents)
    assert "Resuming" in w2v(*arguments, "normalise=all", "trainer.max_updates=2")
    assert checkpoint_of(Path("run"))["vocabulary"] == contents["vocabulary"]
    listed("on no", "on")
    more = "normalise=all", "trainer.max_updates=3"
    assert "transcripts have changed" in w2v.refuses(*arguments, *more)


def test_a_first_release_run_keeps_its_vocabulary(w2v):
    """That release lowered a dotted capital I to two characters, and misread this lexicon."""
    Path("lexicon.txt").write_text("i\u0307n 1.0 i n\nni n i\n")
    arguments = finetune(listed("i\u0307n ni", "ni"), "lexicon=lexicon.txt")
    w2v(*arguments)
    contents = checkpoint_of(Path("run")) | {"version": 3, "first_version": 1}
    del contents["vocabulary"]["normalisation"]
    contents["vocabulary"]["tokens"]["lexicon"]["i\u0307n"] = [["n", "i", "n"]]
    checkpoint = Checkpoint.read(store_as_only_checkpoint(contents))
    listed("İn ni", "ni")
    assert "Resuming" in w2v(*arguments, "trainer.max_updates=2")
    assert checkpoint_of(Path("run"))["vocabulary"] == checkpoint.vocabulary


@pytest.mark.parametrize(
    ("names", "spoken", "settings"),
    [
        (BUCKWALTER, "S b A H / | h r", {"word_delimiter_token": "/"}),
        ([*SPECIAL, "|", *"ab'\u2019"], "a \u2019 | b '", {}),
        ([*SPECIAL, "|", *"AB"], "A | B", {}),
        ([*SPECIAL, "|", *"AB"], "A | B", {"do_lower_case": True}),
        (["|", "a", "b", "[UNK]", "[PAD]"], "b | a", {"pad_token": "[PAD]", "unk_token": "[UNK]"}),
        ([*SPECIAL, *"你好"], "你 好", {}),
        (
            [*SPECIAL, "t", "tS", "aI", "|"],
            "tS aI | t",
            {
                "kind": "Wav2Vec2PhonemeCTCTokenizer",
                "do_phonemize": False,
                "word_delimiter_token": "|",
            },
        ),
    ],
)
def test_a_tokenizer_decodes_as_in_transformers_both_ways(names, spoken, settings, tmp_path):
    def decoded(vocabulary):
        text = " ".join(span.text for span in Tokens.of(vocabulary).words(path))
        return text.upper() if vocabulary["upper_case"] else text

    theirs = saved_tokenizer(tmp_path, names, **settings)
    path = [step for name in spoken.split() for step in (names.index(name), theirs.pad_token_id)]
    vocabulary = read_vocabulary(ModelFolder(tmp_path), len(names), None)  # default pad_token_id
    assert decoded(vocabulary) == theirs.decode(path)

    tokens = Tokens.of(vocabulary)
    words = tokens.normalise.words(theirs.decode(path))
    lines = (f"{word}\t{' '.join(tokens.spellings(word)[0])}\n" for word in words)
    (tmp_path / "lexicon.txt").write_text("".join(lines))
    search = BeamSearch(tokens, SearchOptions(lexicon=str(tmp_path / "lexicon.txt")))
    spans = search(20 * np.eye(len(names))[path], 1.0, 0.0).words
    assert [span.text for span in spans] == words

    (out := tmp_path / "exported").mkdir()
    for name, contents in tokenizer_files(vocabulary).items():
        (out / name).write_text(json.dumps(contents))
    exported = json.loads((out / "tokenizer_config.json").read_text())
    kind = getattr(transformers, exported.pop("tokenizer_class"))
    assert kind(out / "vocab.json", **exported).decode(path) == theirs.decode(path)
    (out / "config.json").write_text(json.dumps({"pad_token_id": tokens.blank}))
    assert decoded(read_vocabulary(ModelFolder(out), len(names), None)) == theirs.decode(path)


def test_fine_tuning_an_imported_recogniser_keeps_case_that_carries_meaning(w2v):
    checkpoint = saved_recogniser("model", BUCKWALTER, word_delimiter_token="/")
    out = w2v("check", listed("SbAH hb", "Hb"), checkpoint)
    assert "(normalise=none)" in out and "keeps its head" in out and "It gains" not in out
    out = w2v("check", listed("SbAH hb", "Hb"), checkpoint, "head=conv")
    assert "(normalise=none)" in out and "A H S b h |" in out and "It lacks" not in out


def test_a_trained_head_without_its_vocabulary(w2v):
    checkpoint = saved_recogniser("trained/checkpoint-40", BUCKWALTER)
    shutil.move("trained/checkpoint-40/vocab.json", "trained")
    message = w2v.refuses("transcribe", checkpoint, listed("b"))
    assert "no vocab.json" in message and f"from {Path('trained').absolute()}" in message
    assert "logits" not in package.load("trained/checkpoint-40").layer_names()

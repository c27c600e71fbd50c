"""Self-training: a recogniser transcribes unlabelled audio, and a new one learns from that too.

The teacher is the run itself. Its student is an ordinary run inside it, on tables that lie beside
it. Every stage keeps its results, so the same command resumes at any of them.
"""

import contextlib
import functools
import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.folder import LAST, SELF_TRAINING, adopt, latest_checkpoint
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.overlap import overlapping_rows
from w2v.data.scan import scan
from w2v.data.sources.config import SourceConfig
from w2v.data.stores.base import Rows
from w2v.decoding.language_model import lm_path
from w2v.errors import W2VError, require, require_extra
from w2v.inference.journal_store import JournalStore
from w2v.inference.scoring import open_scorer
from w2v.inference.segments import Listed, as_table
from w2v.inference.transcription import DecodingConfig, Transcriber
from w2v.inference.tuning import Rates
from w2v.recipes.feature_cache import CachingScorer, FeatureCache
from w2v.recipes.fit import length_for_new_head, seconds_of
from w2v.recipes.pseudo_labels import Heard, speech_segments, transcribe_segments, trusted_segments
from w2v.recipes.set_up import Job, SetUp
from w2v.tasks.asr.ctc import CtcTask
from w2v.training.costs import checkpoint_bytes
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.run_folder import RunFolder
from w2v.utils.cache import digest_of
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration, muted, size
from w2v.utils.places import file_stamp
from w2v.utils.settings import as_paths, flatten

logger = logging.getLogger(__name__)

_UNLABELLED_WORTH = 1 / 4  # of labelled audio, for sizing the student's run
_MUCH_MORE = 5  # times the labelled audio
_MOST_TIME_MASK_SHARE = 0.2  # see `_fitted`
# The tables name only audio that the user's own settings have let in, at a URL too.
_TABLES = SourceConfig(time_unit="s", first_channel=0, allow_urls=True)


class SelfTraining:
    """Each rank gets a copy and calls it, as it does a `Job`."""

    def __init__(self, job: Job) -> None:
        self._job = replace(job, cache_in=job.config.run_path, stage="teacher")
        self._folder = job.config.run_path / SELF_TRAINING

    def __call__(self, group: ProcessGroup) -> bool:
        """True when it is finished, and False when a signal stopped it."""
        self._group = group
        group.on_main(self._open_unlabelled)
        if not self._job(group, self._plan):
            return False
        with RunFolder(self._config).locked() if group.is_main else contextlib.nullcontext():
            tables = group.on_main(self._write_labelled)
            transcripts, before = self._transcribe(group.on_main(self._write_segments))
            student = self._student(tables, transcripts)
            logger.info("Fine-tuning again from the same start, on both kinds of transcript.")
            if not student(group):
                return False
            group.on_main(lambda: self._keep_the_better(student.config.run_path, before))
        return True

    # Before the teacher trains

    def _open_unlabelled(self) -> None:
        """All that can be wrong with the input shows here, and not after hours of training."""
        config = self._job.config
        require_extra("silero_vad", extra="vad")
        if config.task.lm:
            lm_path(config.task.lm)
        else:
            logger.warning(
                "Self-training gains little without lm=, because the recogniser then learns only "
                "its own spelling. Give plain text in this language."
            )
        names = as_paths(config.task.unlabelled) or []
        self._unlabelled = [scan(names, config, config.loader.timeout_seconds)] if names else []

    def _plan(self, teacher: SetUp) -> None:
        """Take what the later stages need from the teacher's set-up, and say what all will cost."""
        trainer, forecast, features = teacher
        task = trainer.step.task
        self._config = trainer.config
        self._precision = trainer.step.precision
        require(
            forecast.valid_plan,
            "Self-training needs a validation set, to tell whether it helps. Give valid=.",
        )
        assert forecast.valid_plan and features
        self._train, self._valid = trainer.plan.selection, forecast.valid_plan.selection
        if self._config.task.lm and isinstance(task, CtcTask):
            require_extra("numba", extra="beam")
        forecast.is_due = False

        def announce() -> Path | None:
            unlabelled = sum(index.hours(rows) for index, rows in self._untranscribed()) * 3600
            require(unlabelled, "All the audio has text. Give other recordings as unlabelled=.")
            folder, cache_bytes = features.lasting_folder(unlabelled)
            student = self._student_length(unlabelled) if task.config.scale_to_labels else None
            batch, updates = student or (trainer.config.trainer.batch_seconds, task.last_update)
            encoding, training = forecast.pace(is_cached=bool(folder))
            teaching = len(trainer.updates) * trainer.config.trainer.batch_seconds
            labelled = seconds_of(self._train) + seconds_of(self._valid) if folder else 0
            encoder = encoding * (unlabelled + labelled)
            total = encoder + training * (teaching + batch * updates)
            disk = 2 * checkpoint_bytes(trainer.config, task) + cache_bytes
            logger.info(
                f"Self-training on {duration(unlabelled)} of unlabelled audio takes about "
                f"{duration(total)} from its start, {duration(encoder)} of it for the encoder, and "
                f"up to {size(disk)} of disk."
            )
            return folder

        self._features = features.root
        self._cache_folder = self._group.on_main(announce)

    def _untranscribed(self) -> Iterator[tuple[CorpusIndex, np.ndarray]]:
        """All of unlabelled=, and the rows of data= that have no text."""
        yield from ((index, np.arange(len(index))) for index in self._unlabelled)
        index = self._train.index
        lacks_text = np.array([not utterance.has_text for utterance in index])
        if len(rows := np.flatnonzero(lacks_text & (index.samples != UNUSABLE))):
            yield index, rows

    # The tables

    def _write_labelled(self) -> dict[str, Any]:
        """The teacher's own split, as settings for its student."""
        train = self._train
        weights = self._config.weights or [1.0] * len(self._config.data)
        corpora = np.split(train.rows, train.corpus_starts()[1:-1])
        data = {
            self._write(f"labelled-{number}", map(Listed, map(train.index.__getitem__, rows))): w
            for number, (rows, w) in enumerate(zip(corpora, weights, strict=True), 1)
            if len(rows)
        }
        valid = self._write("valid", (Listed(self._valid.index[row]) for row in self._valid.rows))
        return {"data": list(data), "weights": list(data.values()), "valid": [valid]}

    def _write_segments(self) -> str:
        """The unlabelled speech, without any that is transcribed, validated or tested on."""
        config = self._config
        timeout = config.loader.timeout_seconds
        limits = self._folder / "journals" / "speech", config.task.longest_seconds, timeout
        found = (speech_segments(index, rows, *limits) for index, rows in self._untranscribed())
        segments = list(dict.fromkeys(itertools.chain.from_iterable(found)))
        require(segments, "No speech was found in the unlabelled audio. Give other recordings.")
        with muted():
            index = scan(self._write("segments", map(Listed, segments)), _TABLES, timeout)
        held_out = RunFolder(config).load_indexes(_held_out_names(config.run_path)).values()
        known = [(selection.index, selection.rows) for selection in (self._train, self._valid)]
        known += [(other, np.flatnonzero(other.samples != UNUSABLE)) for other in held_out]
        usable = np.flatnonzero(index.samples != UNUSABLE)
        rows = np.setdiff1d(usable, overlapping_rows(index, usable, known, timeout))
        require(len(rows), "All the unlabelled speech is in data= or valid= too. Give other audio.")
        logger.info(
            f"Found {counted(len(rows), 'segment')} of speech, {duration(3600 * index.hours(rows))}"
            f". Left out: {len(usable) - len(rows)} that are labelled or held out."
        )
        return self._write("segments", (Listed(index[row]) for row in rows))

    def _transcribe(self, segments: str) -> tuple[str, list[Rates]]:
        """On every rank. Returns the table of transcripts, and the teacher's error rates."""
        task = self._config.task
        with muted():
            index = scan(segments, _TABLES, self._config.loader.timeout_seconds)
        with self._transcriber(self._config.run_path) as transcriber:
            rates = _rates(transcriber)
            stamp = task.lm and file_stamp(str(lm_path(task.lm)))
            teacher = open_checkpoint(self._config.run_path).digest()
            recipe = digest_of((teacher, stamp, transcriber.settings))
            journal = self._folder / "journals" / "transcripts"
            store: JournalStore[Heard] = JournalStore(Rows(index), journal, recipe)
            transcribe_segments(transcriber, store, self._group)
        # Speech that the teacher gets half as right as its validation set is another kind of sound.
        usual = max(0, 1 - rates[-1].wer / 100) / 2
        least = usual if task.min_confidence is None else task.min_confidence

        def write() -> str:
            held_out = (self._valid.index[row].text or "" for row in self._valid.rows)
            trusted = list(trusted_segments(store, least, held_out, transcriber.scoring))
            require(trusted, "No transcript is left to learn from. Lower min_confidence.")
            return self._write("transcripts", trusted)

        return self._group.on_main(write), rates

    @contextlib.contextmanager
    def _transcriber(self, run: Path) -> Iterator[Transcriber]:
        task = self._config.task
        device = self._config.trainer.device
        config = DecodingConfig(
            lm=task.lm, encoding=task.encoding, device=device, precision=self._precision
        )
        with open_scorer(run, config) as scorer:
            if self._cache_folder:
                scorer = CachingScorer(scorer.model, config, FeatureCache(self._cache_folder))
            yield Transcriber(scorer, config)

    def _write(self, name: str, rows: Iterable[Listed]) -> str:
        path = (self._folder / f"{name}.tsv").absolute()
        write_text(path, "".join(as_table(rows)))
        return str(path)

    # The student

    def _student_length(self, unlabelled_seconds: float) -> tuple[float, int]:
        return length_for_new_head(seconds_of(self._train) + _UNLABELLED_WORTH * unlabelled_seconds)

    def _fitted(self, unlabelled_seconds: float) -> dict[str, float]:
        """What a recipe that follows the amount of labels changes for the student."""
        batch_seconds, updates = self._student_length(unlabelled_seconds)
        fitted = {"trainer.batch_seconds": batch_seconds, "trainer.max_updates": updates}
        task = self._config.task
        if task.recipe == "frozen" and unlabelled_seconds > _MUCH_MORE * seconds_of(self._train):
            # The recipe suits minutes of audio. Hours gain more from twice the updates than from a
            # second view. Much lighter masks would help greedy decoding, and harm the search.
            fitted["task.consistency"] = 0.0
            fitted["task.time_mask_share"] = min(task.time_mask_share, _MOST_TIME_MASK_SHARE)
        return fitted

    def _student(self, tables: dict[str, Any], transcripts: str) -> Job:
        """The teacher's recipe, layers and learning rate, with a length that suits its corpus."""
        job = self._job
        settings = self._config.to_dict() | asdict(_TABLES) | tables
        settings["data"] = [*tables["data"], transcripts]
        settings["weights"] = [*tables["weights"], 1.0] if self._config.weights else None
        settings["task"] |= dict.fromkeys(["unlabelled", "lm", "min_confidence", "features"])
        with muted():
            index = scan(settings["data"] + settings["valid"], _TABLES)
        settings["allow_urls"] = self._config.allow_urls or index.is_remote()
        settings["encoding"] = self._config.encoding

        left_out = [key for key in job.defaults["keys"] if key.startswith(("trainer.", "task."))]
        if self._config.task.scale_to_labels:
            unlabelled = 3600 * index.hours(np.arange(*index.corpus_starts()[-3:-1]))
            fitted = self._fitted(unlabelled)
            for key in fitted.keys() & left_out:
                _put(settings, key, fitted[key])
                left_out.remove(key)

        # Other transcripts make another student, and leave this one as it is.
        texts = [utterance.text for utterance in index]
        folder = self._folder / f"student-{digest_of((index.digest(), texts))[:8]}"
        settings["run_dir"] = str(folder)
        if stored := latest_checkpoint(folder):  # it resumes with the settings that `fit` chose
            for key, value in flatten(stored.config).items():
                if key in left_out:
                    _put(settings, key, value)
        source = job.source
        run = self._config.run_path
        teacher = latest_checkpoint(run)
        last = (run / "checkpoints" / LAST).resolve()
        if source and teacher and last in map(Path.resolve, source.files):  # it resumed from itself
            settings["init_from"] = start = teacher.config["init_from"]
            source = open_checkpoint(start) if start else None
        defaults = job.defaults | {"keys": left_out}
        cache_in = run if self._cache_folder else None
        return Job(settings, defaults, source, cache_in=cache_in, stage="student")

    def _keep_the_better(self, student: Path, before: list[Rates]) -> None:
        run = self._config.run_path
        with muted(), self._transcriber(student) as transcriber:
            after = _rates(transcriber)
        logger.info(f"Self-training, on {counted(len(self._valid), 'validation utterance')}:")
        names = ["greedy", "with lm="] if self._config.task.lm else ["greedy"]
        for name, old, new in zip(names, before, after, strict=False):
            logger.info(
                f"  {name:10}CER {old.cer:.1f} -> {new.cer:.1f}  WER {old.wer:.1f} -> {new.wer:.1f}"
            )
        if np.sum(after) < np.sum(before):
            logger.info(f"The new recogniser is better, so {run} stands for {adopt(run, student)}.")
        else:
            logger.info(f"The new recogniser is no better, so {run} keeps the first one.")
        shutil.rmtree(self._features, ignore_errors=True)


def _rates(transcriber: Transcriber) -> list[Rates]:
    """On the validation set: greedy, and then with any language model that helps."""
    if not (tuning := transcriber.tuning):
        raise W2VError("The run has lost its private/ folder. Give a new run_dir=.")
    return [tuning.plain_rates, tuning.rates if tuning.setting else tuning.plain_rates]


def _put(settings: dict[str, Any], key: str, value: Any) -> None:
    *groups, name = key.split(".")
    functools.reduce(dict.__getitem__, groups, settings)[name] = value


def _held_out_names(run: Path) -> list[str]:
    return [name for name in ("valid", "test") if (run / f"{name}.index").exists()]

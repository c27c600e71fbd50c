"""The transcripts that a killed `w2v transcribe` had finished."""

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.inference.transcription import Transcript, Word
from w2v.utils.files import append_text, beside, cache_folder, whole_lines
from w2v.utils.places import file_stamp

logger = logging.getLogger(__name__)


class Unfinished:
    """A line for each utterance, under a key of its audio and of all else that decides words."""

    def __init__(self, out: Path | None, data: list[str], recipe: dict[str, Any]) -> None:
        self._recipe = _digest(recipe)
        self._is_required = out is not None
        self._keys: dict[Utterance, str] = {}
        job = _digest([self._recipe, str(Path.cwd()), data])
        self.path = beside(out, "unfinished") if out else cache_folder() / "unfinished" / job
        self._earlier: dict[str, list[Any]] = {}
        self._is_kept = True
        with contextlib.suppress(OSError):  # the first write says why
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for line in whole_lines(self.path):
                with contextlib.suppress(ValueError, KeyError, TypeError):  # cut by a kill
                    row = json.loads(line)
                    self._earlier[row["key"]] = row["words"]
        self._start = "\n"  # ends any line that was cut

    def find(self, utterance: Utterance) -> list[Transcript] | None:
        """Call it before the audio is read, so that a file that changes meanwhile is redone."""
        key = _digest([self._recipe, utterance.source, file_stamp(utterance.path)])
        self._keys[utterance] = key
        if key not in self._earlier or utterance.problem:
            return None
        return [Transcript(utterance.id, [Word(*w) for w in words]) for words in self._earlier[key]]

    def add(self, utterance: Utterance, transcripts: list[Transcript]) -> None:
        if not self._is_kept or transcripts[0].problem:  # which the next launch tries again
            return
        words = [transcript.words for transcript in transcripts]
        row = {"id": utterance.id, "words": words, "key": self._keys[utterance]}
        try:
            append_text(self.path, self._start + json.dumps(row) + "\n")
        except W2VError:
            if self._is_required:
                raise
            self._is_kept = False
            logger.warning(
                f"cannot write to {self.path.parent}, so a kill would lose this job's work. "
                "Give out=, or set W2V_CACHE."
            )
        self._start = ""

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

import json

import pytest

from w2v.inference.timed_text import FORMATS, NOT_HEARD, NOT_WRITTEN, Transcript, Word


def test_a_transcripts_confidence_is_the_mean_of_its_spoken_words():
    spoken = [Word("a", 0, 1, 0.5), Word("b", 1, 2, 1.0)]
    others = [Word("c", 2, 2, 0, NOT_HEARD), Word("", 2, 3, flag=NOT_WRITTEN)]
    assert Transcript("x", spoken + others).confidence == 0.75
    assert Transcript("x", others).confidence is None
    assert FORMATS["ctm"].of_utterance(Transcript("x", spoken[:1])) == "x 1 0.000 1.000 a 0.50\n"


@pytest.mark.parametrize(("calibrated", "is_aligned"), [(True, False), (False, True)])
def test_json_says_whether_confidences_are_calibrated(calibrated, is_aligned):
    transcript = Transcript("x", [Word("a", 0, 1, 0.5)], None, calibrated, is_aligned)
    row = json.loads(FORMATS["jsonl"].of_utterance(transcript))
    assert (row["confidence"], row["words"][0]["confidence"]) == (0.5, 0.5)
    assert row["calibrated"] is calibrated
    assert ("not_written" in row) is is_aligned

from pathlib import Path

import pytest

from w2v.errors import W2VError
from w2v.utils.cache import CacheEntry


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("W2V_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def number_in(path):
    return int(path.read_text())


def writes(text):
    return lambda path: path.write_text(text)


def test_a_new_state_replaces_the_old_one_of_its_subject_alone(cache):
    for subject, state, text in [("a", 1, "10"), ("b", 1, "20"), ("a", 2, "30")]:
        assert CacheEntry("kind", subject, state, subfolders=1).store(writes(text))
    keys = [("a", 1), ("b", 1), ("a", 2)]
    assert [CacheEntry("kind", *key, 1).load(number_in) for key in keys] == [None, 20, 30]
    assert sum(map(Path.is_file, cache.rglob("*"))) == 2


def test_a_damaged_entry_counts_as_absent():
    entry = CacheEntry("kind", "a")
    entry.store(writes("damaged"))
    assert entry.load(number_in) is None
    for text in ("7", "8"):
        with entry.file(writes(text), check=number_in) as path:
            assert number_in(path) == 7


def test_a_cache_that_cannot_be_written_stops_nothing(cache, capsys):
    cache.touch()
    entry = CacheEntry("kind", "a")
    assert not entry.store(writes("7"))
    with entry.file(writes("7")) as path:
        assert number_in(path) == 7
    assert capsys.readouterr().out.count("Set W2V_CACHE") == 1


def test_a_fault_in_what_is_written_is_not_hidden():
    def refuse(path):
        raise W2VError("too many words")

    with pytest.raises(W2VError, match="too many words"):
        CacheEntry("kind", "a").store(refuse)

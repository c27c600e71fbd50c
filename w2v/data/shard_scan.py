"""The earlier name of `sources.prepared.write_index`."""

from w2v.data.sources.prepared import write_index as write_own_index  # noqa: F401

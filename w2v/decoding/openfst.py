"""Graphs as OpenFst files, in Kaldi's convention: labels are pdf + 1, and weights are costs."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from w2v.errors import W2VError, import_extra, require
from w2v.ops.forward_backward import Graph
from w2v.utils.files import atomic_path
from w2v.utils.lines import read_lines

Arc = tuple[int, int, int, int, float]  # source, target, input, output, cost
_MAGIC = (2125659606).to_bytes(4, "little")


def write_graph(graph: Graph, path: Path) -> None:
    """The file's state 0 is the start, and its state n + 1 is the graph's n."""
    kaldifst = import_extra("kaldifst", "fst")
    fst = kaldifst.StdVectorFst()
    fst.start = fst.add_state()
    for weight in graph.last:
        fst.set_final(fst.add_state(), -weight)
    labels = (graph.pdfs + 1).tolist()
    steps = [(-1, state, weight) for state, weight in enumerate(graph.first) if weight > -math.inf]
    steps += zip(graph.sources.tolist(), graph.targets.tolist(), graph.weights, strict=True)
    for source, target, weight in steps:
        label = labels[target]
        fst.add_arc(source + 1, kaldifst.StdArc(label, label, -weight, target + 1))
    with atomic_path(path) as scratch:
        if not fst.write(str(scratch)):
            raise OSError("the disk did not take all of it")


def read_graph(file: str, pdfs: int) -> Graph:
    """Binary or text. Each state is split by the pdfs that enter it, as `Graph` needs."""
    start, arcs, finals = _read(Path(file).expanduser())
    require(arcs and finals, f"{file} has no arcs or no final state. Give a denominator graph.")
    labels = {label for _, _, label, _, _ in arcs}
    require(
        min(labels) >= 1 and max(labels) <= pdfs,
        f"{file} has labels from {min(labels)} to {max(labels)}, and this model's pdfs are 1 to "
        f"{pdfs}, without epsilons. `w2v export format=fst` writes its pdfs.txt and a graph.",
    )
    numbers: dict[tuple[int, int], int] = {}
    leaving = defaultdict(list)
    for source, target, label, _, cost in arcs:
        leaving[source].append((numbers.setdefault((target, label), len(numbers)), -cost))
    first = np.full(len(numbers), -np.inf)
    for state, weight in leaving[start]:
        first[state] = np.logaddexp(first[state], weight)
    steps = [(n, *step) for (state, _), n in numbers.items() for step in leaving[state]]
    require(steps and leaving[start], f"{file} has no path. Give a denominator graph.")
    last = np.array([-finals.get(state, math.inf) for state, _ in numbers])
    columns = (np.array(column) for column in zip(*steps, strict=True))
    return Graph(np.array([label - 1 for _, label in numbers]), first, last, *columns)


def _read(path: Path) -> tuple[int, list[Arc], dict[int, float]]:
    kaldifst = import_extra("kaldifst", "fst")
    require(path.is_file(), f"{path} is not a file. Give an OpenFst graph, such as den.fst.")
    with path.open("rb") as file:
        header = file.read(32)
    if not header.startswith(_MAGIC):
        return _read_text(path)
    kind = kaldifst.StdConstFst if b"const" in header else kaldifst.StdVectorFst
    fst = kind.read(str(path.absolute())) if b"standard" in header else None
    if fst is None:
        raise W2VError(f"{path} is damaged, or its arcs are not OpenFst's standard ones.")
    fst = kaldifst.StdVectorFst(fst)
    arcs = [
        (state, arc.nextstate, arc.ilabel, arc.olabel, arc.weight.value)
        for state in range(fst.num_states)
        for arc in kaldifst.ArcIterator(fst, state)
    ]
    costs = {state: fst.final(state).value for state in range(fst.num_states)}
    return fst.start, arcs, {state: cost for state, cost in costs.items() if cost < math.inf}


def _read_text(path: Path) -> tuple[int, list[Arc], dict[int, float]]:
    """Parsed here, because the library's parser ends the process on a bad line."""
    arcs: list[Arc] = []
    finals = {}
    for line in read_lines(path):
        fields = line.text.split()
        try:
            if len(fields) <= 2:
                finals[int(fields[0])] = float([*fields, "0"][1])
            else:
                source, target, label, output = map(int, fields[:4])
                (cost,) = fields[4:] or ["0"]
                arcs.append((source, target, label, output, float(cost)))
        except ValueError:
            expected = "expected `source target input output [cost]` or `state [cost]`, in numbers"
            raise line.error(expected) from None
    return arcs[0][0] if arcs else 0, arcs, finals

"""ELAN's .eaf files."""

import functools
import math
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from w2v.data.sources.tiers import Annotation, Medium, Tier
from w2v.errors import W2VError, require
from w2v.utils.places import Place, is_url

_LAST_ID = "HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"
_SLOTS = ("TIME_SLOT_REF1", "TIME_SLOT_REF2")
_SCHEMA = {
    "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation": (
        "http://www.mpi.nl/tools/elan/EAFv3.0.xsd"
    )
}
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_Position = tuple[float, float, tuple[int, ...]]  # a start, an end, and the order within those


class Eaf:
    def __init__(self, path: Place, text: str) -> None:
        require("<!ENTITY" not in text, f"{path} declares XML entities. Save it from ELAN.")
        parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
        try:
            self._root = ElementTree.fromstring(text.lstrip(), parser)
            self._read(path)
        except (ElementTree.ParseError, KeyError, ValueError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise W2VError(
                f"{path} is damaged ({cause}). Check that it is whole, and that ELAN opens it."
            ) from error

    def copy(self, found: Mapping[int, str], folder: Path) -> str:
        for number, path in found.items():
            if number < len(self._descriptors):
                self._descriptors[number].attrib |= _link(path, folder)
            else:
                self._header.insert(0, Element("MEDIA_DESCRIPTOR", _link(path, folder)))
        return _serialised(self._root)

    def _read(self, path: Place) -> None:
        root = self._root
        if (header := root.find("HEADER")) is None:
            raise KeyError("HEADER")
        unit = header.get("TIME_UNITS", "milliseconds")
        require(unit == "milliseconds", f"{path} counts in {unit}. Convert it to milliseconds.")
        self._header = header
        self._descriptors = header.findall("MEDIA_DESCRIPTOR")
        self.media = list(map(_medium, self._descriptors))
        self._times = {
            slot.attrib["TIME_SLOT_ID"]: int(slot.attrib["TIME_VALUE"]) / 1000
            for slot in root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
        }
        self._members = {
            tier.attrib["TIER_ID"]: tier.findall("ANNOTATION/*[@ANNOTATION_ID]")
            for tier in root.iterfind("TIER")
        }
        self._by_id = {}
        self._earlier: dict[tuple[str, str], str] = {}  # by a tier and a slot: the slot before it
        self._later: dict[tuple[str, str], str] = {}
        for name, members in self._members.items():
            for member in members:
                self._by_id[member.attrib["ANNOTATION_ID"]] = name, member
                if member.tag == "ALIGNABLE_ANNOTATION":
                    first, last = (member.attrib[slot] for slot in _SLOTS)
                    self._earlier[name, last] = first
                    self._later[name, first] = last
        used = [*self._by_id, f"a{root.findtext(_LAST_ID, '')}"]
        self._last_id = max((int(name[1:]) for name in used if name[1:].isdecimal()), default=0)
        self._position = functools.cache(self._find_position)
        types = {one.attrib["LINGUISTIC_TYPE_ID"]: one for one in root.iterfind("LINGUISTIC_TYPE")}
        self.tiers = [
            self._tier(tier, types[tier.attrib["LINGUISTIC_TYPE_REF"]])
            for tier in root.iterfind("TIER")
        ]

    def _tier(self, tier: Element, kind: Element) -> Tier:
        """Annotations without times of their own, such as a sentence's words, are joined."""
        name = tier.attrib["TIER_ID"]
        entries = []
        for member in self._members[name]:
            fill = functools.partial(_set_value, member)
            position = self._position(member.attrib["ANNOTATION_ID"])
            entries.append((position, member.findtext("ANNOTATION_VALUE", ""), fill))
        if kind.get("CONSTRAINTS", "").startswith("Symbolic"):
            # Until somebody types in it, a segment has no annotation on such a tier.
            parents = [
                one.attrib["ANNOTATION_ID"] for one in self._members[tier.attrib["PARENT_REF"]]
            ]
            taken = {member.get("ANNOTATION_REF") for member in self._members[name]}
            for parent in (parent for parent in parents if parent not in taken):
                fill = functools.partial(self._add_child, tier, parent)
                entries.append((self._position(parent), "", fill))
        groups = defaultdict(list)
        for (start, end, _), text, fill in sorted(entries, key=lambda entry: entry[0]):
            groups[start, end].append(Annotation(start, end, text, fill))
        annotations = [
            group[0]._replace(text=" ".join(word for one in group for word in one.text.split()))
            for group in groups.values()
        ]
        has_vocabulary = bool(kind.get("CONTROLLED_VOCABULARY_REF"))
        return Tier(name, annotations, tier.get("PARTICIPANT"), has_vocabulary=has_vocabulary)

    def _find_position(self, name: str) -> _Position:
        tier, member = self._by_id[name]
        if member.tag == "REF_ANNOTATION":
            start, end, order = self._position(member.attrib["ANNOTATION_REF"])
            previous = member.get("PREVIOUS_ANNOTATION")
            return start, end, (*order, self._position(previous)[2][-1] + 1 if previous else 0)
        start, steps = self._nearest_time(tier, member.attrib[_SLOTS[0]], self._earlier)
        end, _ = self._nearest_time(tier, member.attrib[_SLOTS[1]], self._later)
        return start, end, (steps,)

    def _nearest_time(
        self, tier: str, slot: str, neighbours: dict[tuple[str, str], str]
    ) -> tuple[float, int]:
        """Also how many annotations lie between the slot and that time."""
        if slot in self._times or (tier, slot) not in neighbours:
            return self._times.get(slot, math.nan), 0
        time, steps = self._nearest_time(tier, neighbours[tier, slot], neighbours)
        return time, steps + 1

    def _add_child(self, tier: Element, parent: str, text: str) -> None:
        self._last_id += 1
        _add(tier, "REF_ANNOTATION", self._last_id, text, {"ANNOTATION_REF": parent})
        for record in self._root.iterfind(_LAST_ID):
            record.text = str(self._last_id)


def _medium(descriptor: Element) -> Medium:
    """A remote URL gives only its file's name. Some programs write %20 for a space."""
    urls = [descriptor.get(key, "") for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL")]
    urls = [form.replace("\\", "/") for url in urls if url for form in (url, unquote(url))]
    paths = [re.sub(r"^file:(//[^/.]*(?=/)|/*(?=\.\.?/))?", "", url) for url in urls]
    paths += [url.rpartition("/")[2] for url in urls]
    return Medium(
        [path for path in dict.fromkeys(paths) if path and not is_url(path)],
        int(descriptor.get("TIME_ORIGIN", 0)) / 1000,
        descriptor.get("MIME_TYPE", "").startswith("audio"),
    )


def write_eaf(tiers: Sequence[Tier], recording: str | None, folder: Path) -> str:
    """For a file in `folder`. A tier follows its parent."""
    date = datetime.now().astimezone().isoformat(timespec="seconds")
    root = Element(
        "ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0"
    )
    header = SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    if recording:
        SubElement(header, "MEDIA_DESCRIPTOR", _link(recording, folder))
    order = SubElement(root, "TIME_ORDER")
    numbers: dict[tuple[str | None, float], int] = {}  # of annotations, by their tier and start
    for tier in tiers:
        kind = "label" if tier.is_symbolic else "word" if tier.parent else "utterance"
        links = {"PARTICIPANT": tier.speaker, "PARENT_REF": tier.parent}
        element = SubElement(root, "TIER", TIER_ID=tier.name, LINGUISTIC_TYPE_REF=kind)
        element.attrib |= {key: value for key, value in links.items() if value}
        for start, end, text, _ in tier.annotations:
            number = numbers[tier.name, start] = len(numbers) + 1
            if tier.is_symbolic:
                parent = {"ANNOTATION_REF": f"a{numbers[tier.parent, start]}"}
                _add(element, "REF_ANNOTATION", number, text, parent)
                continue
            slots = {key: f"ts{len(order) + n}" for n, key in enumerate(_SLOTS, 1)}
            # ELAN has no points, so one lasts a millisecond.
            times = round(1000 * start), round(1000 * end) + tier.has_points
            for slot, time in zip(slots.values(), times, strict=True):
                SubElement(order, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(time))
            _add(element, "ALIGNABLE_ANNOTATION", number, text, slots)
    order[:] = sorted(order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(numbers))
    SubElement(root, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="utterance", TIME_ALIGNABLE="true")
    children = [("word", "Included_In", "true"), ("label", "Symbolic_Association", "false")]
    for kind, constraint, is_timed in children:
        about = {"CONSTRAINTS": constraint, "TIME_ALIGNABLE": is_timed}
        SubElement(root, "LINGUISTIC_TYPE", about, LINGUISTIC_TYPE_ID=kind)
    for _, constraint, _ in children:
        SubElement(root, "CONSTRAINT", STEREOTYPE=constraint, DESCRIPTION="")
    ElementTree.indent(root, "    ")
    return _serialised(root)


def _add(tier: Element, tag: str, number: int, text: str, links: dict[str, str]) -> None:
    member = SubElement(SubElement(tier, "ANNOTATION"), tag, links, ANNOTATION_ID=f"a{number}")
    _set_value(member, text)


def _set_value(member: Element, text: str) -> None:
    member[:] = []
    SubElement(member, "ANNOTATION_VALUE").text = text


def _link(path: str, folder: Path) -> dict[str, str]:
    """The attributes of a media descriptor, for a file in `folder`."""
    kind = "audio/x-wav" if path.lower().endswith(".wav") else mimetypes.guess_type(path)[0]
    link = {"MEDIA_URL": path, "MIME_TYPE": kind or "audio/*"}
    if not is_url(path):
        link["MEDIA_URL"] = f"file://{path}"
        link["RELATIVE_MEDIA_URL"] = re.sub(r"^(?!\.\./)", "./", os.path.relpath(path, folder))
    return link


def _serialised(root: Element) -> str:
    text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'

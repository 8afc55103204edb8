"""Take people's labels for the audit sample, and give back its figures or a validation set."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

from ...calibrators import DataError, ValidationSet
from ...calibrators.class_names import find_classes
from ..served_model import ServedModel
from .drawing import Drawer
from .figures import BIASED, Answers, AuditFigures, check_guarantees, labels_are_biased, measure_answers
from .sample import MAX_DAYS, AuditSample

_FIGURE_LABELS = 2_000
_RECENT_LABELS = 10_000
_COMPARED_DRAWS = 20_000

_AUDIT_ID = re.compile("[0-9a-f]{32}")


class Label(NamedTuple):
    audit_id: Any
    label: Any
    """A class's name or its index."""


@dataclass(frozen=True)
class Rejection:
    audit_id: str
    error: str


@dataclass(frozen=True)
class Receipt:
    stored: int
    rejected: list[Rejection]


class RecentLabels(NamedTuple):
    data: ValidationSet
    are_biased: bool


class AuditLabels:
    def __init__(self, sample: AuditSample, drawer: Drawer, model: ServedModel | None) -> None:
        self.figures = AuditFigures()
        self._sample, self._drawer, self._model = sample, drawer, model
        self._measured: object = None
        self._measuring = threading.Lock()

    def record(self, given: Sequence[Label]) -> Receipt:
        """Store every label that can be used, and name the others. A later label for an id replaces an earlier one."""
        self._drawer.write()
        ids = [str(each.audit_id).strip().lower() for each in given]
        classes = self._sample.class_counts([each for each in set(ids) if _AUDIT_ID.fullmatch(each)])
        indices = _class_indices([each.label for each in given], self._model.labels if self._model else ())
        labels, rejected = {}, []
        for (audit_id, label), key, index in zip(given, ids, indices, strict=True):
            if key not in classes:
                problem = f"this id is unknown or has expired; an id lasts {MAX_DAYS} days at most"
            elif index is None or not 0 <= index < classes[key]:
                problem = f"{str(label)[:80]!r} is not a class's name, or an index from 0 to {classes[key] - 1}"
            else:
                labels[key] = index
                continue
            rejected.append(Rejection(str(audit_id)[:80], problem))
        self._sample.set_labels(labels)
        return Receipt(len(given) - len(rejected), rejected)

    def measure(self, version: int | None) -> AuditFigures:
        """Bring `figures` up to date with the whole fleet's labels for this version's answers."""
        with self._measuring:
            if (state := (version, self._sample.revision())) != self._measured:
                self.figures = self._measure(self._sample.labelled(_RECENT_LABELS, version or 0))
                self._measured = state
            return self.figures

    def recent(self) -> RecentLabels:
        """The latest labels of any version. Where they show that the traffic has changed, only those since then."""
        self._drawer.write()
        if not (labelled := self._sample.labelled(_RECENT_LABELS)):
            raise DataError("no audit image has a label; serve with --audit-share, and post labels to /v1/feedback")
        by_version = ([row for row in labelled if row.version == each] for each in {row.version for row in labelled})
        changed = max(check_guarantees(rows).steady_since for rows in by_version)
        labelled = [row for row in labelled if row.drawn > changed]
        logits, features, labels = self._sample.outputs(labelled)
        early_features = self._model.sampler.early_features if self._model and features is not None else 0
        data = ValidationSet.of(logits, labels, features=features, early_features=early_features)
        return RecentLabels(data, self._are_biased(labelled))

    def clear(self) -> int:
        self._drawer.write()
        return self._sample.clear()

    def _measure(self, labelled: Answers) -> AuditFigures:
        if not (latest := labelled[-_FIGURE_LABELS:]):
            return AuditFigures()
        if self._are_biased(latest):
            return AuditFigures(len(latest), biased=True, note=BIASED)
        return measure_answers(latest, check_guarantees(labelled).are_broken)

    def _are_biased(self, labelled: Answers) -> bool:
        drawn = self._sample.drawn_around(labelled, _COMPARED_DRAWS)
        # Up to the first unlabelled image, either all were labelled or the unlabelled ones have since expired.
        compared = list(dropwhile(lambda row: row.labelled is not None, drawn))
        return any(row.labelled for row in compared) and labels_are_biased(compared)


def _class_indices(labels: Sequence[Any], names: Sequence[str]) -> list[int | None]:
    """Text is a class's name if one matches, and otherwise its index, since a CSV file has only text."""
    texts = list({label.strip() for label in labels if isinstance(label, str)})
    named = dict(zip(texts, find_classes(texts, names), strict=True))

    def index(label: Any) -> int | None:
        if isinstance(label, str) and named[label.strip()] is not None:
            return named[label.strip()]
        whole = re.fullmatch(r"([0-9]{1,9})(\.0*)?", str(label).strip())
        return int(whole[1]) if whole else None

    return [index(label) for label in labels]

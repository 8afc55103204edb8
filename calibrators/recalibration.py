"""Everything that turns dropout logits into calibrated probabilities under one approach: a map, then corrections."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .approaches import Approach, operand_of
from .backend import A, in_float64, log_softmax, namespace
from .chunks import in_chunks
from .corrections import ClassTerms, Correction
from .maps import Map, Shifted
from .scores import Averaged, Scored, average, probabilities_and_scores


@dataclass(frozen=True)
class Recalibration:
    """It computes in float64, where a map that saturates still keeps the classes apart."""

    approach: Approach
    map: Map
    corrections: tuple[Correction, ...] = ()
    keeps_class: bool = False
    """Whether to undo any change of predicted class that the map causes. Only approaches 1 and 2 have such changes."""

    @property
    def parameter_count(self) -> int:
        return self.map.parameter_count + sum(each.parameter_count for each in self.corrections)

    @property
    def class_counts(self) -> set[int]:
        """The numbers of classes that its per-class parameters are for."""
        counts = {each.classes for each in self.corrections if isinstance(each, ClassTerms)}
        return counts | {len(self.map.w)} if isinstance(self.map, Shifted) else counts

    def __call__(self, logits: A, raw: Averaged[A] | None = None) -> Averaged[A]:
        """Recalibrate one chunk of logits [N, L, C]. A caller that has `raw`, their plain average, saves that work."""
        logs, mutual_information = self.apply_map(logits, raw)
        return Averaged(self.correct(logs), mutual_information)

    def apply_map(self, logits: A, raw: Averaged[A] | None = None) -> Averaged[A]:
        if self.approach is Approach.EQUIVALENT_LOGIT:
            # This approach has no recalibrated passes, so its mutual information is that of the raw ones.
            logs, mutual_information = raw or average(in_float64(logits))
            logs = log_softmax(self.map(operand_of(logs, self.approach).x))
        else:
            operand = operand_of(in_float64(logits), self.approach)
            logs, mutual_information = average(operand.recalibrated(self.map(operand.x)))
            if self.keeps_class:
                _put_first(logs, (raw or average(in_float64(logits))).log_probabilities.argmax(-1))
        return Averaged(logs, mutual_information)

    def correct(self, logs: A) -> A:
        for correction in self.corrections:
            logs = correction(logs)
        return logs

    def score(self, logits: Tensor) -> Scored:
        """The probabilities and scores of any number of logits [N, L, C]."""
        probabilities, *scores = in_chunks(lambda rows: probabilities_and_scores(self(logits[rows])), logits)
        return Scored(probabilities, torch.stack(scores))


def recalibrate(logits: Tensor, map_: Map, approach: Approach) -> Scored:
    """Apply a map alone to logits [N, L, C] of any float type."""
    return Recalibration(Approach(approach), map_).score(logits)


def _put_first(logs: A, classes: A) -> None:
    """In each row, exchange the largest log-probability with that of the given class. Modifies `logs` in place."""
    rows, leaders = namespace(logs).arange(len(logs), device=logs.device), logs.argmax(-1)
    logs[rows, classes], logs[rows, leaders] = logs[rows, leaders], logs[rows, classes]

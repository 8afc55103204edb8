"""Fit a whole recalibration: the map that a method names or that `auto` chooses, and then its corrections."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..approaches import Approach
from ..chunks import in_chunks
from ..corrections import Correction
from ..recalibration import Recalibration
from ..scores import Averaged, Scored, average, probabilities_and_scores, take
from .class_terms import fit_class_terms
from .fitter import Fitter, Method
from .image_temperature import fit_image_temperature
from .selection import Recipe, choose_recipe


class RecalibrationFitter:
    """Fits any method under any approach to float32 logits [N, L, C], and shares the work between those fits."""

    def __init__(self, logits: Tensor, labels: Tensor, *, is_part: bool = False) -> None:
        """`is_part` says that these are some rows of a set whose labels are already known to match its logits."""
        self.logits, self.labels = logits, labels
        self.maps = Fitter(logits, labels, is_part=is_part)
        self._rough_maps = self.maps.rough()
        self._chosen: dict[bool, Recipe] = {}
        self._latest: tuple[Recalibration, Averaged[Tensor]] | None = None

    @cached_property
    def raw(self) -> Averaged[Tensor]:
        """The average of the passes, with no calibration."""
        return Averaged(*in_chunks(lambda rows: average(self.logits[rows].double()), self.logits))

    def recipe(self, method: Method, shift: bool = False, per_class: bool = False) -> Recipe:
        if method != "auto":
            return Recipe(method, shift, per_class)
        if per_class not in self._chosen:
            self._chosen[per_class] = choose_recipe(self.maps.equivalent_logits, self.labels, per_class)
        return self._chosen[per_class]

    def fit(self, method: Method, approach: Approach, shift: bool = False, per_class: bool = False) -> Recalibration:
        return self.follow(self.recipe(method, shift, per_class), approach, is_auto=method == "auto")

    def follow(self, recipe: Recipe, approach: Approach, is_auto: bool) -> Recalibration:
        """A named method's map is fitted to its optimum. `auto` saves that time, and keeps the predicted class."""
        maps = self._rough_maps if is_auto else self.maps
        fitted = Recalibration(approach, maps.fit(recipe.method, approach, recipe.shift), keeps_class=is_auto)
        for wanted, fit in ((recipe.per_class, fit_class_terms), (recipe.image_temperature, fit_image_temperature)):
            if wanted:
                correction: Correction = fit(self.output(fitted).log_probabilities, self.labels)
                fitted = replace(fitted, corrections=(*fitted.corrections, correction))
        return fitted

    def score(self, recalibration: Recalibration) -> Scored:
        """The same as `recalibration.score` of these rows, but from the work that the fit has done."""
        output = self.output(recalibration)
        probabilities, *scores = in_chunks(lambda rows: probabilities_and_scores(take(output, rows)), output[0])
        return Scored(probabilities, torch.stack(scores))

    def output(self, recalibration: Recalibration) -> Averaged[Tensor]:
        """What a recalibration gives for these rows. The last map's output is kept, since that is the costly step."""
        bare = replace(recalibration, corrections=())
        if self._latest is None or self._latest[0] != bare:
            raw = self.raw
            parts = in_chunks(lambda rows: bare.apply_map(self.logits[rows], take(raw, rows)), self.logits)
            self._latest = bare, Averaged(*parts)
        logs, mutual_information = self._latest[1]
        return Averaged(in_chunks(lambda rows: [recalibration.correct(logs[rows])], logs)[0], mutual_information)

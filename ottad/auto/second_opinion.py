"""The frozen model's vote on what rehearsed weights are unsure of. In mild conditions it is often right."""

from torch import Tensor

from ottad.adapt.state import Stateful
from ottad.auto.repertoire import NEAR
from ottad.backends.backbone import Backbone

_CLEAR_LEAD, _VOTING_LEAD, _CLOSE_LEAD = 0.8, 0.6, 0.5  # of the top score over the next
_FIXED_VIEW_LEAD = 0.98  # there the frozen model is hard to beat, and reuse pays for asking it
_MOST_CLOSE_SHARE, _SHARE_FRAMES = 0.3, 48
_SPOT_CHECK_EVERY = 8
_MOST_MISSES = 4  # in a row. Fewer may be frames of something half in view.


class SecondOpinion(Stateful):
    """A blinded model is sure too. So it votes only while it still names each class on clear cases of it.

    It may overrule a clear case only once it has told two classes apart in the present light.
    """

    def __init__(self, model: Backbone) -> None:
        self.model = model
        self.misses = [0] * model.classes
        self.clear_cases = [0] * model.classes
        self.close_share = 0.0  # where close calls are common the scene is hard, and it would do worse still
        self.light: list[float] = []
        self.named: list[int] = []  # the classes that it has got right in that light

    def notice(self, look: Tensor) -> None:
        """`look` is the latest frame's, in the site's steps."""
        if not self.light or (look - look.new_tensor(self.light)).abs().max() > NEAR:
            self.light, self.named = look.tolist(), []

    def revise(self, x: Tensor, logits: Tensor, rows: list[int], passes: int, *, fixed_view: bool) -> None:
        """Change these rows of `logits` in place, the closest calls first."""
        top = logits.softmax(1).topk(2)
        leads, labels = (top.values[:, 0] - top.values[:, 1]).tolist(), top.indices[:, 0].tolist()
        for row in rows:
            self.close_share += ((leads[row] < _CLOSE_LEAD) - self.close_share) / _SHARE_FRAMES
        if self.close_share > _MOST_CLOSE_SHARE:
            return
        checks = [row for row in rows if leads[row] >= _CLEAR_LEAD and self._due(labels[row])][:passes]
        if checks:
            for row, answer in zip(checks, self.model(x[checks]).logits.argmax(1).tolist(), strict=True):
                self._mark(labels[row], answer)
        if max(self.misses) >= _MOST_MISSES:
            return
        limit = _FIXED_VIEW_LEAD if fixed_view and len(self.named) > 1 else _VOTING_LEAD
        unsure = [row for row in rows if leads[row] < limit]
        if unsure := sorted(unsure, key=leads.__getitem__)[: passes - len(checks)]:
            scores = (logits[unsure].softmax(1) + self.model(x[unsure]).logits.cpu().softmax(1)) / 2
            logits[unsure] = scores.clamp_(min=1e-12).log_()

    def _mark(self, label: int, answer: int) -> None:
        self.misses[label] = 0 if answer == label else self.misses[label] + 1
        if answer == label and label not in self.named:
            self.named.append(label)

    def _due(self, label: int) -> bool:
        """A miss is followed up at once, and a class that it has lost is checked less often."""
        misses = self.misses[label]
        self.clear_cases[label] += 1
        gap = _SPOT_CHECK_EVERY * (4 if misses else 1)
        return 0 < misses < _MOST_MISSES or self.clear_cases[label] % gap == 1

"""How long a batch takes: a fixed cost for launching it, and a cost for each FLOP. On a GPU the first is most of it."""

_MEMORY = 0.85  # of each earlier batch's weight
_LEAST_SPREAD = 0.2  # of the batches' FLOPs over their mean, to tell the two costs apart


class Timing:
    """A straight line through recent batches."""

    def __init__(self, launch_s: float, seconds_per_flop: float) -> None:
        self._launch_s, self._seconds_per_flop = launch_s, seconds_per_flop
        self._means: list[float] = []  # of FLOPs, seconds, FLOPs squared, and FLOPs times seconds

    def seconds(self, flops: float) -> float:
        return self._launch_s + flops * self._seconds_per_flop

    def flops_in(self, seconds: float) -> float:
        return max(seconds - self._launch_s, 0) / self._seconds_per_flop if self._seconds_per_flop else float("inf")

    def observe(self, flops: float, seconds: float) -> None:
        if not (expected := self.seconds(flops)):
            return
        before = self._means or [flops, expected, flops**2, flops * expected]
        now = flops, seconds, flops**2, flops * seconds
        self._means = [_MEMORY * old + (1 - _MEMORY) * new for old, new in zip(before, now, strict=True)]
        mean_flops, mean_s, squares, products = self._means
        variance = squares - mean_flops**2
        if variance > (_LEAST_SPREAD * mean_flops) ** 2:
            through_origin = mean_s / mean_flops
            slope = (products - mean_flops * mean_s) / variance
            self._seconds_per_flop = min(max(slope, through_origin / 100), through_origin)
            self._launch_s = mean_s - self._seconds_per_flop * mean_flops
        else:
            scale = mean_s / self.seconds(mean_flops)
            self._launch_s, self._seconds_per_flop = scale * self._launch_s, scale * self._seconds_per_flop

"""What the teacher-student methods share."""

from ottad.adapt.adapter import Adapter
from ottad.adapt.weights import Teacher, WeightSet
from ottad.config.schema import Fraction, Whole


class Taught(Adapter):
    """A method with a teacher of momentum `teacher_momentum`, which stops moving after `freeze_teacher_after` frames.

    The teacher answers, unless it is intransigent (momentum 1) or will become so: then the student does.
    """

    teacher_momentum: Fraction = 0.999
    freeze_teacher_after: Whole = 0

    def setup(self) -> None:
        self.teacher = Teacher(self.student, self.teacher_momentum, self.freeze_teacher_after)

    @property
    def student_answers(self) -> bool:
        return self.teacher_momentum == 1 or self.freeze_teacher_after > 0

    @property
    def answering(self) -> WeightSet:
        return self.student if self.student_answers else self.teacher


class Intransigent:
    """Mix in first, for a method's form whose teacher never learns from the student."""

    paper = "Intransigent Teachers"
    teacher_momentum = 1.0

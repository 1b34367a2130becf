"""Adaptation: adding the targets' unlabelled clips to the enrolment.

Each adaptation starts from the labelled enrolment alone, so attribution errors do not accumulate.
"""

from rpl_jax.system.adaptation.adapted_enrolment import Adapted
from rpl_jax.system.adaptation.attribution import attribute_clips, check_adaptable
from rpl_jax.system.adaptation.harm_check import find_harm

__all__ = ["Adapted", "attribute_clips", "check_adaptable", "find_harm"]

"""Auditing labelled clips and assembling them into an enrolment."""

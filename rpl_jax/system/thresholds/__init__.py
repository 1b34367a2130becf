"""The threshold: estimated at enrolment, or calibrated on labelled clips."""

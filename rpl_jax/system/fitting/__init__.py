"""Fitting a recipe's candidates to an enrolment, and scoring with them."""

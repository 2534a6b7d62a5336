"""Generators and checkers that the tests share."""

"""Reads a teacher's scores that are stored in the rows, and checks them against the student's tokens."""

"""Reads, renders, asks and writes the rows that a planned job has left."""
